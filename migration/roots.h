// Stores that overlap. Clients of zk://h, zk://h/app and zk://h/app/x share data, but each root has
// a "/.metastore" of its own, so a move of zk://h/app is announced only to the second.
//
// The others must not write to the moved subtree. Every writer first makes its member record and
// then reads the flags of the roots around and inside its own. A coordinator first flags the pause
// and then looks for members at those roots, and fails if it finds one. So either the coordinator
// sees the client, or the client sees the flag.
//
// A client knows the roots around its own from its URL. It learns of one inside from a notice,
// which that root's coordinator leaves in every enclosing "/.metastore" before it pauses anyone.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/retrying.h"
#include "migration/control.h"

namespace metastore::internal {

class Operator;

// "/x" for a path at or below "/x/.metastore".
std::optional<std::string_view> InnerRootOf(std::string_view path);

// The subtrees of one store that take no writes, because they move or have moved under another
// root.
class MovedSubtrees {
 public:
  MovedSubtrees() = default;

  // `control` is the session's own. A flag that the session may not read counts as absent.
  static Future<MovedSubtrees> Read(std::shared_ptr<Session> session, Control control);

  // "ROOT has moved to TARGET" if `path` is in one; otherwise null.
  const std::string* NewsOf(std::string_view path) const;
  // kReadOnly, with the cause, if `path` is in one.
  absl::Status Admit(std::string_view path) const;
  // Whether one of the moves may yet fail, so that it is worth reading again.
  bool undecided() const { return undecided_; }
  bool empty() const { return subtrees_.empty(); }

 private:
  struct Subtree;
  Future<void> ReadOuter(std::shared_ptr<Session> session, Control control);
  Future<void> ReadInner(std::shared_ptr<Session> session);
  void Add(Url root, const Flag& flag);

  // The session's own root, from the top of the tree.
  std::string own_root_;
  std::vector<std::shared_ptr<const Subtree>> subtrees_;
  bool undecided_ = false;
};

// A coordinator's sessions at the roots that enclose its source.
class OuterRoots {
 public:
  // Leaves a notice at each. An error names the first that could not be told.
  Future<void> Notify(std::shared_ptr<Operator> op);
  // Empty if no client is opened by one of them.
  Future<std::string> Blocker() const;
  Future<void> Close();

 private:
  Future<void> NotifyOne(std::shared_ptr<Operator> op, Url root);

  std::vector<std::shared_ptr<Session>> sessions_;
};

// The epoch that each root inside a store has there.
using InnerEpochs = std::map<std::string, std::uint32_t>;

// Leaves a copy of the committed flag in each inner root, for clients whose login ends there.
Future<void> TellInnerRoots(std::shared_ptr<Session> source, InnerEpochs roots, Flag committed,
                            std::optional<Guard> guard = std::nullopt);

// Deletes the notices of `store` at the roots around it, if it is in service and no move has begun.
Future<void> WithdrawNotices(std::shared_ptr<Operator> op, std::shared_ptr<Session> store);

// Gives each inner root a marker in the target, so that its fencing tokens rise as well.
Future<void> RaiseInnerEpochs(std::shared_ptr<Session> target, InnerEpochs roots,
                              std::uint32_t at_least, std::optional<Guard> guard);

}  // namespace metastore::internal
