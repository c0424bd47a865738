// Leader election. The leader is the candidate that holds the ResourceLock at the election's path:
//
//   Election election(store, "/controller");
//   auto candidate = election.Stand("node-1:8080").Get();
//   auto changes = candidate->OnChange([](const Leadership& now) { ... });
//   if (candidate->ValidToken()) ...
#pragma once

#include <metastore/store.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

namespace metastore {

namespace internal {
class Campaign;
struct LockAccess;
}  // namespace internal

enum class Role {
  kNoLeader,   // no one is known to lead: the seat is empty, or this store has no session
  kLeading,    // this candidate leads
  kFollowing,  // someone else leads
};

// A stable name in lower case, such as "no_leader".
std::string_view Name(Role role);

// An election, as one candidate or observer sees it.
struct Leadership {
  Role role = Role::kNoLeader;
  std::string leader;  // the leader's value; empty with kNoLeader
  Token token = 0;     // larger for each later term; 0 unless kLeading

  friend bool operator==(const Leadership&, const Leadership&) = default;
};

// Stands for election until it resigns or is destroyed, and stands again whenever it is deposed.
// A leader that loses its session stops leading, and if it wins again has a larger token. A
// migration changes nothing. Move-only, and otherwise thread-safe. It does not keep its store open.
// An empty candidate, such as a moved-from one, acts as one that has resigned.
class Candidate {
 public:
  Candidate() = default;
  Candidate(Candidate&&) noexcept = default;
  Candidate& operator=(Candidate&& other) noexcept;
  // Resigns, and waits as ~LockHandle does.
  ~Candidate();

  // The latest view. It says kLeading only while ValidToken has a value.
  Leadership leadership() const;

  // The fencing token, if this candidate leads at this instant. See LockHandle::ValidToken.
  std::optional<Token> ValidToken() const;

  // Reports the present view, and then each change, on the callback executor.
  Subscription OnChange(std::function<void(const Leadership&)> listener) const;

  // Completes once this candidate leads, however long that takes.
  //   kClosed: it resigned, or the store closed.
  Future<Token> Elected() const;

  // As on LockHandle: kFenced unless this candidate leads.
  Future<Written> Put(std::string_view path, std::string value, PutOptions options = {}) const;
  Future<void> Delete(std::string_view path, DeleteOptions options = {}) const;
  Future<std::vector<Written>> Commit(const Transaction& transaction,
                                      CommitOptions options = {}) const;
  Future<void> DeleteTree(std::string_view path) const;

  // Stops leading and standing at once, and completes when its record is gone. It is idempotent,
  // and never deletes a successor's record.
  Future<void> Resign() const;

 private:
  friend class Election;
  friend struct internal::LockAccess;
  explicit Candidate(std::shared_ptr<internal::Campaign> campaign)
      : campaign_(std::move(campaign)) {}

  std::shared_ptr<internal::Campaign> campaign_;
};

// Names an election. Cheap, copyable and thread-safe; it keeps the store open. Candidates race for
// an empty seat, in no order.
class Election {
 public:
  Election(Store store, std::string_view path) : store_(std::move(store)), path_(path) {}

  // Completes once the candidate leads or follows. Equal values do not make candidates the same.
  //   kLockBusy: the path holds a persistent record, so no one can ever lead.
  Future<Candidate> Stand(std::string value) const;

  // The leader's value, or nullopt if there is none.
  Future<std::optional<std::string>> Leader(ReadOptions options = {}) const;

  // Reports the present view, and then each change, without standing: the role is never kLeading.
  Future<Subscription> Observe(std::function<void(const Leadership&)> listener) const;

 private:
  Store store_;
  std::string path_;
};

}  // namespace metastore
