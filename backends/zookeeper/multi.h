// Transactions in the forms of ZooKeeper's C client.
#pragma once

#include <zookeeper/zookeeper.h>

#include <list>
#include <vector>

#include "backends/zookeeper/protocol.h"

namespace metastore::internal::zk {

NodeStat FromC(const ::Stat& stat);

// To the C client a null pointer means null data, which other clients tell from empty.
const char* DataOf(const Op& op);
int SizeOf(const Op& op);
int ModeOf(const Op& op);

class AclVector {
 public:
  explicit AclVector(std::vector<Acl> list);
  AclVector(const AclVector&) = delete;
  AclVector& operator=(const AclVector&) = delete;

  const ACL_vector* get() const { return &vector_; }

 private:
  std::vector<Acl> text_;
  std::vector<ACL> entries_;
  ACL_vector vector_ = {};
};

// The steps of a multi, and the memory into which the C client writes their results.
class Multi {
 public:
  // `ops` and `default_acl` must last until Send returns.
  Multi(const std::vector<Op>& ops, const ACL_vector* default_acl, SessionId session);

  int Send(zhandle_t* handle, void_completion_t completion, const void* context);
  Verdict Conclude(Code code);

 private:
  std::list<AclVector> acls_;
  std::vector<zoo_op_t> steps_;
  std::vector<zoo_op_result_t> replies_;
  std::vector<::Stat> stats_;
  std::vector<OpResult> results_;
};

}  // namespace metastore::internal::zk
