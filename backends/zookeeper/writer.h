#pragma once

#include <absl/container/flat_hash_set.h>
#include <metastore/backend.h>

#include <memory>
#include <string>
#include <vector>

#include "backends/zookeeper/batch.h"
#include "backends/zookeeper/inheritance.h"
#include "backends/zookeeper/reader.h"
#include "backends/zookeeper/session.h"
#include "backends/zookeeper/sibling_listings.h"
#include "backends/zookeeper/transaction_plan.h"

namespace metastore::internal::zk {

// Carries out writes on the session's connection. It must outlive its futures.
//
// The C client does not tell the zxid of a transaction that only creates, yet that is each new
// record's revision. So such a transaction also sets the session's stamp, an empty ephemeral
// record below kStampsPath.
class Writer {
 public:
  Writer(const BackendContext& context, const Chroot& chroot, ZooKeeperSession& session,
         Reader& reader)
      : chroot_(chroot),
        session_(session),
        reader_(reader),
        inheritance_(context, chroot, session) {}

  // As on Backend.
  Future<std::vector<Result<Written>>> Apply(std::vector<Write> writes);
  Future<std::vector<Result<Written>>> ApplyInPlace(std::vector<const Write*> writes);
  Future<std::vector<Result<std::vector<Written>>>> Apply(std::vector<WriteSet> sets);
  Future<std::int64_t> NextSequence(std::string parent);
  Future<void> AdvanceSequence(std::string parent, std::int64_t next);

 private:
  std::string StampPath() const;
  Planner::Setting CurrentSetting() const;
  Future<void> Send(std::vector<TransactionPlan*> transactions);
  Future<void> Advance(Planner& batch, bool first, SiblingListings* listings = nullptr);
  Future<bool> CheckSizes(Planner& batch, const std::vector<Op>& ops, RequestLimit& limit);
  void NoteEphemerals(const std::vector<Op>& ops, const Verdict& verdict);
  Future<Verdict> Commit(const std::vector<Op>& ops, SiblingListings* listings = nullptr);
  Future<void> Ensure(std::string path, bool ephemeral);
  Future<void> SkipNumbers(std::string server_parent, std::int64_t count);

  const Chroot& chroot_;
  ZooKeeperSession& session_;
  Reader& reader_;
  AclInheritance inheritance_;
  bool has_stamp_ = false;
  // The hashes of the paths of this session's ephemeral nodes, and at most what those paths add to
  // the transaction that ends it, counting creates that are on their way.
  absl::flat_hash_set<std::size_t> ephemerals_;
  std::size_t ephemeral_bytes_ = 0;
  // What the last batch left for the next one's Setting.
  bool expect_absent_ = false;
  bool check_sequences_ = false;
};

}  // namespace metastore::internal::zk
