// One node of a small sharded key-value service. Every node registers itself and stands for
// controller. The controller assigns shards to the nodes that are up. A node locks the shards that
// it is given, and writes to them only under those locks.
//
//   /storage/config          "shards", which may grow, and "read_only_node"
//   /storage/nodes/NAME      who is up
//   /storage/controller      who assigns
//   /storage/assigned/SHARD  who should own each shard
//   /storage/owners/SHARD    who does
//   /storage/data/SHARD      its value
#pragma once

#include <metastore/metastore.h>

#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

namespace storage {

class Node {
 public:
  // Joins the service. Destroying the node leaves it.
  static absl::StatusOr<std::unique_ptr<Node>> Start(const metastore::Store& store,
                                                     const std::string& name);

  // kFenced unless this node owns the shard.
  absl::Status Write(const std::string& shard, const std::string& value) const;

  bool IsController() const { return candidate_.ValidToken().has_value(); }
  std::set<std::string> Shards() const;

 private:
  using Table = metastore::TableView<std::string>;

  Node(metastore::Store store, std::string name, metastore::DynamicConfig config,
       metastore::ServiceView nodes, Table assigned, Table owners);

  std::shared_ptr<metastore::ResourceLock> LockOf(const std::string& shard) const;
  void Listen();
  // These run on the store's callback executor, one at a time.
  void Reconcile();
  void AssignShards();
  void LockAssignedShards();

  const metastore::Store store_;
  const std::string name_;
  const metastore::DynamicConfig config_;
  const metastore::ServiceView nodes_;
  const Table assigned_;
  const Table owners_;
  metastore::Registration registration_;
  metastore::Candidate candidate_;
  metastore::Token caught_up_in_term_ = 0;

  mutable std::mutex mutex_;
  std::map<std::string, std::shared_ptr<metastore::ResourceLock>> locks_;  // by shard

  // Last, so that the listeners have ended before anything that they use is destroyed.
  std::vector<metastore::Subscription> subscriptions_;
};

}  // namespace storage
