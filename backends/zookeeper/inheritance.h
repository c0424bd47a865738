// ZooKeeper's access lists are not inherited: each create names its own. A login that named only
// itself would lock all others out of what they share with it, so some nodes copy their parent's.
#pragma once

#include <metastore/backend.h>

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "backends/zookeeper/session.h"

namespace metastore::internal::zk {

struct InheritedAcl {
  std::vector<Acl> acl;
  // Everyone in the parent's list is in this one.
  bool complete = true;
};

// The list for a node that `username` creates below one whose list the server shows as `shown`,
// which is empty if it may not be read. The creator gets every right, since it goes on to use the
// node. With `shared`, so does everyone who could have created the node, short of administering it.
InheritedAcl Inherit(std::vector<Acl> shown, std::string_view username, bool shared);

class AclInheritance {
 public:
  AclInheritance(const BackendContext& context, const Chroot& chroot, ZooKeeperSession& session);

  // Sets Op::acl of the creates that inherit, which are never those that have a list already. Gives
  // a verdict if the transaction cannot be sent: a parent is missing, or its list cannot be copied
  // and someone would be locked out.
  Future<std::optional<Verdict>> Assign(std::vector<Op>& ops);

 private:
  bool Inherits(const Op& op) const;
  // Whether `op` is at a request of locks/evictions.h, which another client must be able to read.
  bool IsEvictionRequest(const Op& op) const;

  const InheritAcls mode_;
  // The credentials name a list, which serves where the parent's cannot be copied.
  const bool has_acl_;
  const bool has_login_;
  // The credentials have a login, and leave the access list to us.
  const bool enabled_;
  const std::string private_root_;  // the server's
  ZooKeeperSession& session_;
};

}  // namespace metastore::internal::zk
