// Puts and deletes that keep a tree whole, on a store without transactions.
#pragma once

#include <metastore/backend.h>

#include <cstdint>
#include <string>
#include <unordered_map>
#include <vector>

#include "backends/oxia/keyspace.h"
#include "backends/oxia/session.h"
#include "backends/oxia/tree.h"

namespace metastore::internal::oxia {

// A batch goes through these steps together, and each costs a round trip only if a write needs it:
//
//   Inspect  reads what is to be deleted or made ephemeral, and looks for its children.
//   Prepare  makes the parents that are not known to exist, and draws sequence numbers.
//   Commit   writes.
//   Mend     looks again, after a create for the parent and after a delete for children.
//
// When one client creates a child while another deletes the parent, at least one of them sees the
// other in the last step and puts the parent back.
class Writer {
 public:
  Writer(Keyspace& keys, Tree& tree, const Session& session)
      : keys_(keys), tree_(tree), session_(session) {}

  // As on Backend.
  Future<std::vector<Result<Written>>> Apply(std::vector<Write> writes);

  // Drops what is remembered of a record that someone has changed.
  void OnChange(const std::string& path, bool deleted);

 private:
  struct Job;
  using Jobs = std::vector<Job*>;

  Future<void> Inspect(Jobs jobs);
  Future<void> InspectOnce(Jobs jobs, bool fresh);
  Future<void> Prepare(Jobs jobs);
  Future<void> Number(std::string parent, Jobs jobs);
  Future<void> Commit(Jobs jobs, bool last_round);
  Mutation MutationOf(Job& job, bool last_round) const;
  void Settle(Job& job, Result<Meta> result, bool last_round);
  Future<void> Mend(Jobs jobs);
  Future<void> MendCreates(Jobs jobs);
  Future<void> MendDeletes(Jobs jobs);
  Future<void> Withdraw(Job* job, absl::Status why);

  Keyspace& keys_;
  Tree& tree_;
  const Session& session_;
  // The versions of this session's ephemeral records, which need no inspection while they hold.
  std::unordered_map<std::string, std::int64_t> ephemerals_;
};

}  // namespace metastore::internal::oxia
