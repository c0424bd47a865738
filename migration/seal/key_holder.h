// A session that may change the lists of a sealed store.
//
// Someone must keep the admin right, or no seal could be undone. If that were the operator's login,
// every program that shares it could reopen a record, and without a login every program at all. So
// the right goes to a *key*: a login made up for the seal, and stored in a record that only the
// operator may read. Without a login that is everyone, but no program uses the key by accident.
//
// One session at a time holds the *claim*, an ephemeral record. It makes all changes itself, so
// once the claim has gone with it, none of its changes can still arrive.
#pragma once

#include <metastore/migration.h>

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "migration/acls/rights.h"
#include "migration/operator/operator.h"
#include "migration/seal/records.h"

namespace metastore::internal::seal {

// Longer than the session of an operator that was killed can last.
inline constexpr Duration kClaimPatience = std::chrono::seconds(15);
inline constexpr Duration kClaimPoll = std::chrono::milliseconds(100);

// Adds "PATH: why" to the report's failures, unless it has enough of them.
void NoteFailure(SealReport& report, std::string_view path, std::string_view why);

// The parent of a backend's hidden records. No scan gives it, but it has a list of its own.
inline constexpr const char* kStampsParent = "/.metastore/stamps";

// Belongs to the loop. Its session ends with it, or when the operator is stopped.
class KeyHolder {
 public:
  KeyHolder(std::shared_ptr<Operator> op, std::shared_ptr<Session> plain);
  ~KeyHolder();
  KeyHolder(const KeyHolder&) = delete;
  KeyHolder& operator=(const KeyHolder&) = delete;

  // Logs in with the store's key, and takes the claim. If there is no key, it makes one if
  // `create`, and otherwise gives false.
  Future<bool> Open(bool create);

  // The operator's own session, which lacks the key. It is read-only.
  const std::shared_ptr<Session>& plain() const { return plain_; }
  const std::shared_ptr<Session>& session() const { return session_; }
  const AccessEntry& holder() const { return key_.holder; }
  // Whether `list` is one that this seal has made.
  bool Made(const AccessList& list) const;
  // A list that gives the key every right, and `others` theirs.
  ListPtr ListWith(AccessList others) const;

  // The numbers of the saved pages, in rising order.
  Future<std::vector<std::int64_t>> Pages() const;
  static std::string PathOfPage(std::int64_t number);

  // As on Backend, but tried again.
  Future<std::vector<Result<AccessList>>> GetLists(std::vector<std::string> paths) const;
  Future<std::vector<absl::Status>> SetLists(std::vector<AccessChange> changes) const;
  // It succeeds if there is no such record.
  Future<void> Delete(std::string path) const;

  void LogProgress(std::string_view verb, const SealReport& report) const;

 private:
  Future<std::optional<Key>> ReadKey(std::shared_ptr<Session> reader) const;
  Future<void> LogIn();
  Future<void> MakeKey();
  // False if the key has gone or been replaced.
  Future<bool> Claim();

  const std::shared_ptr<Operator> op_;
  const std::shared_ptr<Session> plain_;
  std::shared_ptr<Session> session_;
  Key key_;
  const Subscription stopping_;
};

// Gives each record its former list, and removes the seal unless one of them fails.
Future<SealReport> Undo(const KeyHolder& holder);

}  // namespace metastore::internal::seal
