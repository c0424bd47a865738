#include "backends/zookeeper/steps.h"

#include <fmt/core.h>

#include <limits>

#include "core/path.h"
#include "core/text.h"

namespace metastore::internal::zk {

bool ServerCanCompare(const std::optional<Version>& version) {
  return !version ||
         (version->number() >= 0 && version->number() < std::numeric_limits<std::uint32_t>::max());
}

std::int32_t Expecting(const std::optional<Version>& version) {
  return version ? static_cast<std::int32_t>(version->number()) : Op::kAnyVersion;
}

WriteSteps StepsFor(const Write& write, const std::string& path, const Sighting* seen,
                    bool expect_absent, SessionId session) {
  const bool present = seen != nullptr ? seen->has_value() : !expect_absent;
  WriteSteps ops;
  const auto add = [&](Op::Kind kind, std::int32_t version = Op::kAnyVersion) {
    ops.push_back({kind, path, kind == Op::Kind::kDelete ? std::string_view() : write.value,
                   version, write.ephemeral, write.sequential,
                   write.null_value && write.value.empty()});
    if (kind == Op::Kind::kCreate && write.access_list) ops.back().acl = *write.access_list;
  };

  if (write.remove) {
    add(Op::Kind::kDelete, Expecting(write.if_version));
  } else if (MustCreate(write) || (!present && !write.if_version)) {
    add(Op::Kind::kCreate);
  } else if (!write.ephemeral) {
    add(Op::Kind::kSet, Expecting(write.if_version));
  } else if (seen != nullptr && *seen && (*seen)->owner == session) {
    add(Op::Kind::kSet, write.if_version ? Expecting(write.if_version) : (*seen)->version);
  } else {
    // A node never changes its owner.
    add(Op::Kind::kDelete, Expecting(write.if_version));
    add(Op::Kind::kCreate);
  }
  return ops;
}

bool ShowsInRead(Code code) {
  return code == Code::kNoNode || code == Code::kNodeExists || code == Code::kBadVersion ||
         code == Code::kNotEmpty || code == Code::kNoChildrenForEphemerals;
}

absl::Status BelongsToZooKeeper(std::string_view path) {
  return MakeError(Error::kInvalidArgument,
                   Quote(path) + " belongs to ZooKeeper; choose another path");
}

absl::Status Missing(const Write& write) {
  const absl::Status missing = ToStatus(Code::kNoNode, write.path);
  return write.remove ? missing : MakeError(Error::kBadVersion, MessageOf(missing));
}

absl::Status AtLastVersion(std::string_view path) {
  return MakeError(Error::kUnsupported,
                   Quote(path) +
                       " is at version 4,294,967,295, the last, which ZooKeeper cannot "
                       "compare; put it once without a condition, which takes it to version 0");
}

absl::Status SequenceFull(const Write& write) {
  return MakeError(Error::kUnsupported,
                   fmt::format("the sequence of {} is used up: ZooKeeper's numbers end at {}; use "
                               "another path, or delete this one once it has no children",
                               Quote(ParentOf(write.path)), FormatCount(kEndOfSequence - 1)));
}

bool HasOwnNumber(std::string_view numbered_path, std::string_view prefix) {
  const auto number = ParseNumber<std::int64_t>(numbered_path.substr(prefix.size()));
  return number && *number >= 0 && *number < kEndOfSequence;
}

absl::Status Blame(const Verdict& verdict, const Op& op, std::string_view path) {
  if (!verdict.explanation.ok()) return verdict.explanation;
  // The right to create or delete a node is in its parent's list.
  const bool creating = op.kind == Op::Kind::kCreate;
  if (verdict.code != Code::kNoAuth || !(creating || op.kind == Op::Kind::kDelete)) {
    return ToStatus(verdict.code, path);
  }
  return MakeError(Error::kPermissionDenied,
                   fmt::format("{} is protected by a ZooKeeper ACL: that of the znode {} does not "
                               "let this client {} {}; check the username and password, or grant "
                               "that right",
                               Quote(path), Quote(ParentOf(op.path)),
                               creating ? "create" : "delete", Quote(NameOf(op.path))));
}

}  // namespace metastore::internal::zk
