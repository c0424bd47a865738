#include "backends/zookeeper/multi.h"

#include <algorithm>
#include <string>
#include <utility>

namespace metastore::internal::zk {
namespace {

constexpr std::size_t kRoomForNumber = 12;  // a sign, ten digits and a terminator

}  // namespace

NodeStat FromC(const ::Stat& stat) {
  return {.mzxid = stat.mzxid,
          .version = stat.version,
          .cversion = stat.cversion,
          .children = stat.numChildren,
          .owner = static_cast<SessionId>(stat.ephemeralOwner),
          .ctime = stat.ctime,
          .mtime = stat.mtime};
}

const char* DataOf(const Op& op) {
  if (op.null_value) return nullptr;
  return op.data.empty() ? "" : op.data.data();
}

int SizeOf(const Op& op) { return op.null_value ? -1 : static_cast<int>(op.data.size()); }

int ModeOf(const Op& op) {
  return (op.ephemeral ? ZOO_EPHEMERAL : 0) | (op.sequential ? ZOO_SEQUENCE : 0);
}

AclVector::AclVector(std::vector<Acl> list) : text_(std::move(list)) {
  for (Acl& entry : text_) {
    entries_.push_back({entry.permissions, {entry.scheme.data(), entry.id.data()}});
  }
  vector_ = {static_cast<std::int32_t>(entries_.size()), entries_.data()};
}

Multi::Multi(const std::vector<Op>& ops, const ACL_vector* default_acl, SessionId session)
    : steps_(ops.size()), replies_(ops.size()), stats_(ops.size()), results_(ops.size()) {
  for (std::size_t i = 0; i < ops.size(); ++i) {
    const Op& op = ops[i];
    const char* path = op.path.c_str();
    switch (op.kind) {
      case Op::Kind::kCheck:
        zoo_check_op_init(&steps_[i], path, op.version);
        break;
      case Op::Kind::kDelete:
        zoo_delete_op_init(&steps_[i], path, op.version);
        break;
      case Op::Kind::kSet:
        zoo_set_op_init(&steps_[i], path, DataOf(op), SizeOf(op), op.version, &stats_[i]);
        break;
      case Op::Kind::kCreate: {
        const ACL_vector* acl = op.acl.empty() ? default_acl : acls_.emplace_back(op.acl).get();
        std::string& numbered = results_[i].numbered_path;
        if (op.sequential) numbered.resize(op.path.size() + kRoomForNumber);
        zoo_create_op_init(&steps_[i], path, DataOf(op), SizeOf(op), acl, ModeOf(op),
                           op.sequential ? numbered.data() : nullptr,
                           static_cast<int>(numbered.size()));
        results_[i].stat.owner = op.ephemeral ? session : 0;
        break;
      }
    }
  }
}

int Multi::Send(zhandle_t* handle, void_completion_t completion, const void* context) {
  return zoo_amulti(handle, static_cast<int>(steps_.size()), steps_.data(), replies_.data(),
                    completion, context);
}

Verdict Multi::Conclude(Code code) {
  Verdict verdict;
  verdict.code = code;
  if (code != Code::kOk) {
    // The steps before the culprit report success, although they were rolled back.
    const auto culprit = std::find_if(replies_.begin(), replies_.end(),
                                      [](const zoo_op_result_t& r) { return r.err != ZOK; });
    if (culprit != replies_.end()) verdict.culprit = culprit - replies_.begin();
    return verdict;
  }
  // Only a set is answered with a stat, but all steps share one number and one time.
  std::int64_t zxid = 0;
  std::int64_t time = 0;
  for (const ::Stat& stat : stats_) {
    zxid = std::max(zxid, stat.mzxid);
    time = std::max(time, stat.mtime);
  }
  for (std::size_t i = 0; i < results_.size(); ++i) {
    OpResult& result = results_[i];
    result.stat.ctime = result.stat.mtime = time;
    if (steps_[i].type == ZOO_SETDATA_OP) result.stat = FromC(stats_[i]);
    result.stat.mzxid = zxid;
    if (!result.numbered_path.empty()) result.numbered_path.erase(result.numbered_path.find('\0'));
  }
  verdict.results = std::move(results_);
  return verdict;
}

}  // namespace metastore::internal::zk
