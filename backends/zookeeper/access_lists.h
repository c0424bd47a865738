// Reads and replaces the access lists of existing nodes.
#pragma once

#include <metastore/backend.h>

#include <memory>
#include <string>
#include <vector>

#include "backends/zookeeper/acl_check.h"
#include "backends/zookeeper/session.h"

namespace metastore::internal::zk {

// It belongs to the loop, and must outlive its futures.
class AccessLists {
 public:
  AccessLists(EventLoop& loop, const Chroot& chroot, ZooKeeperSession& session)
      : loop_(loop), chroot_(chroot), session_(session), idle_(loop) {}

  // As on Backend. The stamps' parent follows "/.metastore" unless the same call names it.
  Future<std::vector<Result<AccessList>>> Get(std::vector<std::string> paths);
  Future<std::vector<absl::Status>> Set(std::vector<AccessChange> changes);

  // Gives up the connections that the last Get may have left open.
  void Rest() { spare_ = nullptr; }

 private:
  EventLoop& loop_;
  const Chroot& chroot_;
  ZooKeeperSession& session_;
  // The last call's, for a moment, since a dump makes one call after another.
  std::unique_ptr<AclCheck> spare_;
  Timer idle_;
};

}  // namespace metastore::internal::zk
