// Who belongs to a replicated group, and how that changes without two majorities at once:
//
//   auto group = Membership::Open(store, "/groups/7").Get();
//   auto id = group->Propose(group->State().current.id, members).Get();
//   group->Acknowledge(*id, "node-1").Get();   // on each member, once it is ready
#pragma once

#include <metastore/store.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>

namespace metastore {

struct MemberSet {
  MemberSet() = default;

  // Given by Propose, and larger for each later proposal. 0 for the empty set of a new group.
  std::uint64_t id = 0;
  std::set<std::string> members;

  friend bool operator==(const MemberSet&, const MemberSet&) = default;
};

struct MembershipState {
  MembershipState() = default;

  MemberSet current;
  // The pending change, and the members of either set that have acknowledged it.
  std::optional<MemberSet> proposed;
  std::set<std::string> acknowledged;
  // The document's count of changes; 0 if there is no document.
  std::uint64_t generation = 0;
  // kCorrupt while the stored document cannot be read, or has a lower generation than this. The
  // rest is then its last good state.
  absl::Status problem;

  friend bool operator==(const MembershipState&, const MembershipState&) = default;
};

// A handle that follows one group, and never goes back to an older state of it. Thread-safe.
// Copies share their state, and keep the store open.
//
// A proposal becomes current in the very write that completes a majority of the current members
// and a majority of the proposed ones, so it needs nothing more from its proposer. A successor
// calls Refresh, and finds the proposal's id in `current` if it committed. If it is still in
// `proposed`, the successor waits for the missing members or withdraws it.
//
// Once a call completes, this handle shows its effect or a later state. Each is safe to repeat
// after an error. Calls can fail as Store's do, and with kCorrupt if the document cannot be read.
class Membership {
 public:
  // Reads the document at `path`, which need not exist, and follows it from then on.
  static Future<Membership> Open(const Store& store, std::string_view path);

  // From memory, during an outage too.
  MembershipState State() const;

  // Catches up with every change that any client had completed before the call.
  Future<void> Refresh() const;

  // Proposes that `members` replace the current set, whose id the caller knows as `current_id`, and
  // gives the proposal's id. If just these members are already pending, or current with nothing
  // pending, it changes nothing and gives that id. A new group's first set needs only its own
  // majority.
  //   kBadVersion:      another change is pending, or the current set is no longer `current_id`.
  //   kInvalidArgument: there are no members, or a name is empty or not UTF-8.
  Future<std::uint64_t> Propose(std::uint64_t current_id, std::set<std::string> members) const;

  // Records that `member` is ready for proposal `id`. It succeeds too if that is already current.
  //   kBadVersion:      the proposal is neither pending nor current.
  //   kInvalidArgument: `member` is in neither set.
  Future<void> Acknowledge(std::uint64_t id, std::string_view member) const;

  // Makes sure that proposal `id` never becomes current.
  //   kBadVersion: it is too late; that set or a later one is current.
  //   kNotFound:   no proposal has had that id yet.
  Future<void> Withdraw(std::uint64_t id) const;

  // Calls `listener` on the callback executor: first with the present state, and then after each
  // change. Quick changes may be reported as one.
  Subscription OnChange(std::function<void(const MembershipState&)> listener) const;

 private:
  struct Owner;
  explicit Membership(std::shared_ptr<Owner> owner) : owner_(std::move(owner)) {}

  std::shared_ptr<Owner> owner_;
};

}  // namespace metastore
