// The steps of a multi that one write needs, and what their failures mean for it.
#pragma once

#include <absl/container/inlined_vector.h>
#include <metastore/backend.h>

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "backends/zookeeper/protocol.h"

namespace metastore::internal::zk {

// A write that loses this many races goes back to the store, which knows its deadline.
inline constexpr int kMaxSetbacks = 16;

// A record as it was read: its Stat, or nullopt if it was absent.
using Sighting = std::optional<NodeStat>;

inline bool MustCreate(const Write& write) { return write.if_absent || write.sequential; }
inline bool MayCreate(const Write& write) {
  return !write.remove && !write.check && !write.if_version;
}
inline bool IsPlainPut(const Write& write) {
  return MayCreate(write) && !MustCreate(write) && !write.ephemeral;
}

// The server takes -1 for any version, and has no room for larger numbers. A read can show that
// one of those does not match, but no write can depend on its matching.
bool ServerCanCompare(const std::optional<Version>& version);
std::int32_t Expecting(const std::optional<Version>& version);

using WriteSteps = absl::InlinedVector<Op, 2>;

// The steps of a put or a delete at the server's `path`, apart from its parents. They refer to its
// value. If the record has not been read, `seen` is null and `expect_absent` is the guess.
WriteSteps StepsFor(const Write& write, const std::string& path, const Sighting* seen,
                    bool expect_absent, SessionId session);

// Whether a read shows why a step got `code`.
bool ShowsInRead(Code code);
// Whether no other child can have the number that the server put after `prefix`.
bool HasOwnNumber(std::string_view numbered_path, std::string_view prefix);

absl::Status BelongsToZooKeeper(std::string_view path);
absl::Status Missing(const Write& write);
absl::Status AtLastVersion(std::string_view path);
absl::Status SequenceFull(const Write& write);
// The error of a write at the store's `path`, whose step `op` got the verdict.
absl::Status Blame(const Verdict& verdict, const Op& op, std::string_view path);

}  // namespace metastore::internal::zk
