// What Oxia's keys, shard tables and errors mean. All of it is pure.
#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "backends/grpc/client.h"
#include "backends/oxia/index_key.h"

namespace metastore::internal::oxia {

// The keys that we write beside the records start with this. They are no paths.
inline constexpr std::string_view kScratchPrefix = ".metastore-";
// Whether `key` is one of those or a canary of Pulsar's, and so nobody's data.
bool IsBookkeeping(std::string_view key);

// Holds the offset of the last entry that a shard has applied, in decimal.
inline constexpr std::string_view kCommitOffsetKey = "__oxia/commit-offset";

// Each session has a key below this, whose value contains the label that it was opened with.
inline constexpr std::string_view kSessionPrefix = "__oxia/session/";
// No session has a negative id, so the server refuses a put under this one.
inline constexpr std::int64_t kNoSession = -1;

// The version of a record between the two operations of a fenced write. No record keeps it: Oxia
// draws none below 0, and those of other stores are not this far below.
inline constexpr std::int64_t kPassingVersion = -(std::int64_t{1} << 62) - 2;

// Stat::revision is one more than the version, and must stay below 2^52.
inline constexpr std::int64_t kHighestVersion = (std::int64_t{1} << 52) - 2;

// Decides which shard holds `key`.
std::uint32_t HashOf(std::string_view key);

// Both ends belong to it.
struct HashRange {
  std::uint32_t first = 0;
  std::uint32_t last = 0;

  bool Overlaps(const HashRange& other) const { return first <= other.last && other.first <= last; }
  bool Contains(std::uint32_t hash) const { return first <= hash && hash <= last; }
};

inline constexpr HashRange kAllHashes = {0, 0xFFFFFFFF};

struct Assignment {
  std::int64_t shard = 0;
  HashRange hashes;
  std::string leader;  // "host:port"; empty during an election
};

// The shards of a namespace, in the order of their hashes.
//   kUnavailable: they do not cover each hash exactly once, as while a namespace is being made.
//   kUnsupported: keys are routed in a way that we do not know.
absl::StatusOr<std::vector<Assignment>> ParseAssignments(const std::string& message,
                                                         std::string_view namespace_name);

// A failed call, in either of the ways that Oxia has encoded them.
struct Failure {
  // For a call that is safe to repeat: kUnavailable if that may help. kSessionLost only says that
  // this server does not know the session.
  absl::Status error;
  // The server turned the request away before it could take effect.
  bool refused = false;
  // Where the server says that the shard's leader is, if it does.
  std::string leader;
};

Failure Diagnose(const rpc::Status& status, std::string_view address);

// The error for a reply that does not fit its request.
absl::Status MalformedReply(std::string_view method);

// `end` does not belong to it. An empty bound is no bound.
struct KeyRange {
  KeyRange() = default;
  KeyRange(std::string from, std::string to) : start(std::move(from)), end(std::move(to)) {}

  std::string start;
  std::string end;
};

// The keys that lie `depth` levels below `path`; its children are at 1. Oxia orders keys by their
// number of slashes and then by their bytes, with the slash last of all. A key that ends in two
// slashes counts as having one less, and so comes at the very end of its level.
KeyRange LevelBelow(std::string_view path, int depth);
// The number of its slashes.
int DepthOf(std::string_view key);

// The internal keys among which a shard's index entries are.
std::vector<KeyRange> IndexRanges(bool legacy);

// Whether the children of `left` come before those of its sibling `right`.
bool ChildrenComeFirst(std::string_view left, std::string_view right);

// Whether the notification at `offset` may have others missing before it, the last one heard being
// at `last`. Oxia skips what it has trimmed without a word. It also spends an offset on a checksum
// now and then, so a gap of one is taken as harmless unless the stream was `resumed` across it.
bool MayHaveMissed(std::int64_t last, std::int64_t offset, bool resumed);

}  // namespace metastore::internal::oxia
