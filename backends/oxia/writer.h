// Puts and deletes that keep a tree whole, on a store without transactions.
#pragma once

#include <metastore/backend.h>

#include <cstdint>
#include <string>
#include <unordered_map>
#include <vector>

#include "backends/oxia/fences.h"
#include "backends/oxia/job.h"
#include "backends/oxia/locator.h"
#include "backends/oxia/plain_check.h"
#include "backends/oxia/session.h"
#include "backends/oxia/tree.h"

namespace metastore::internal::oxia {

// A batch goes through these steps together, and each costs a round trip only if a write needs it:
//
//   Number   draws sequence numbers.
//   Inspect  looks for the record on every shard, unless it is known to be plain, and for the
//            children of what is to be deleted or made ephemeral.
//   Prepare  makes the parents that are not known to exist.
//   Commit   writes.
//   Mend     looks again: after a create for the parent, after a delete for children, and after a
//            put with a placement for other copies.
//
// When one client creates a child while another deletes the parent, at least one of them sees the
// other in the last step and puts the parent back.
//
// A write's fence covers all steps but the last. That one finishes a write that has been applied,
// and would leave the tree broken if closing the fence could stop it.
class Writer {
 public:
  Writer(Locator& locator, Tree& tree, NotificationStreams& notifications,
         const ShardSessions& session, Fences& fences)
      : locator_(locator),
        keys_(locator.keys()),
        tree_(tree),
        plain_(locator, notifications),
        session_(session),
        fences_(fences) {}

  // As on Backend.
  Future<std::vector<Result<Written>>> Apply(std::vector<Write> writes);

  // Drops what is remembered of a record that someone has changed, or without a version deleted.
  void OnChange(const std::string& path, std::optional<std::int64_t> version);

 private:
  Future<void> Number(Jobs jobs);
  Future<void> NumberSiblings(std::string parent, Jobs jobs);
  bool Recall(Job& job) const;
  Future<void> Inspect(Jobs jobs);
  Future<void> InspectOnce(Jobs jobs, bool fresh);
  Future<void> KeepPlacements(Jobs jobs, std::vector<const Item*> records);
  Future<void> RefuseParents(Jobs jobs, bool fresh);
  Future<void> Prepare(Jobs jobs);
  Future<void> MakeParents(Jobs jobs);
  Future<void> Commit(Jobs jobs, bool last_round);
  Mutation MutationOf(Job& job, bool last_round) const;
  void FinishOrRetry(Job& job, Result<Meta> result, bool last_round);
  Future<void> BlameFence(Jobs jobs);

  // In mend.cc.
  Future<void> Mend(Jobs jobs);
  Future<void> MendCreates(Jobs jobs);
  Future<void> MendDeletes(Jobs jobs);
  Future<void> MendCopies(Jobs jobs);
  Future<void> Evict(Job* job, std::vector<Item> others);
  Future<void> Withdraw(Job* job, absl::Status why);

  Locator& locator_;
  Keyspace& keys_;
  Tree& tree_;
  PlainCheck plain_;
  const ShardSessions& session_;
  Fences& fences_;
  // The versions of this session's plain ephemeral records, which need no inspection meanwhile.
  std::unordered_map<std::string, std::int64_t> ephemerals_;
};

}  // namespace metastore::internal::oxia
