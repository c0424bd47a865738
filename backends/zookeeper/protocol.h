// ZooKeeper's requests and answers as plain values, and what they mean to a store.
#pragma once

#include <metastore/backend.h>
#include <metastore/error.h>
#include <metastore/record.h>

#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace metastore::internal::zk {

inline constexpr std::string_view kSystemPath = "/zookeeper";
// Lists an ensemble's servers. It is empty on a standalone server.
inline constexpr std::string_view kConfigPath = "/zookeeper/config";
// See Writer.
inline constexpr std::string_view kStampsPath = "/.metastore/stamps";
// The child that is created and deleted in one step, to use up a sequence number.
inline constexpr std::string_view kFillerName = ".metastore-filler";

// By default a server drops the connection on a request over 1 MiB, and cannot read back a
// transaction that is. Batches stop well short of that, since their sizes are estimates.
inline constexpr std::size_t kBatchBytes = 768 << 10;
// With these, the largest single write fits too.
inline constexpr std::size_t kMaxChrootBytes = 1024;
inline constexpr std::size_t kMaxAclBytes = 8192;

// At most what a request holds besides its steps.
inline constexpr std::size_t kRequestFraming = 32;

// A server that turns a connection away does not say why.
inline constexpr std::string_view kTurnedAway =
    "closed the connection without granting a session, as a server does when this host has reached "
    "its maxClientCnxns, or when it has no quorum or is read-only, and as "
    "a proxy does with no server behind it";

// A parent's counter stops here, and then gives every child this number, or a negative one.
inline constexpr std::int64_t kEndOfSequence = std::numeric_limits<std::int32_t>::max();

// The server's result codes. It may send others.
enum class Code : std::int32_t {
  kOk = 0,
  kMarshallingError = -5,  // any exception in the server
  kUnimplemented = -6,
  kBadArguments = -8,
  kNewConfigNoQuorum = -13,
  kReconfigInProgress = -14,
  kNoNode = -101,
  kNoAuth = -102,
  kBadVersion = -103,
  kNoChildrenForEphemerals = -108,
  kNodeExists = -110,
  kNotEmpty = -111,
  kSessionExpired = -112,
  kInvalidAcl = -114,
  kAuthFailed = -115,
  kSessionMoved = -118,
  kNotReadOnly = -119,
  kEphemeralOnLocalSession = -120,
  kReconfigDisabled = -123,
  kAuthRequired = -124,
  kQuotaExceeded = -125,
  kThrottled = -127,
};

struct NodeStat {
  std::int64_t mzxid = 0;
  std::int32_t version = 0;
  std::int32_t cversion = 0;
  std::int32_t children = 0;
  SessionId owner = 0;  // of an ephemeral node
  bool null_value = false;
  // In milliseconds since 1970. The root has 0.
  std::int64_t ctime = 0;
  std::int64_t mtime = 0;

  friend bool operator==(const NodeStat&, const NodeStat&) = default;
};

using Acl = AccessEntry;

// kWatchedChildren is kChildren, with a one-time watch on them if the connection can have watches.
enum class Query { kData, kChildren, kWatchedChildren, kDescendants };

// The answer to a Query about one path.
struct Node {
  Code code = Code::kOk;
  std::string data;                   // kData
  NodeStat stat;                      // kData
  std::vector<std::string> children;  // kChildren
  std::int64_t descendants = 0;       // kDescendants

  friend bool operator==(const Node&, const Node&) = default;
};

// One step of a transaction.
struct Op {
  enum class Kind { kCheck, kCreate, kSet, kDelete };
  static constexpr std::int32_t kAnyVersion = -1;

  // About what it adds to a request, apart from an access list.
  std::size_t bytes() const { return path.size() + data.size() + 48; }

  Kind kind = Kind::kCheck;
  std::string path;
  std::string_view data = {};
  std::int32_t version = kAnyVersion;
  bool ephemeral = false;
  bool sequential = false;
  bool null_value = false;
  // Of a create. If it is empty, the node gets that of the credentials.
  std::vector<Acl> acl = {};
};

struct OpResult {
  std::string numbered_path;  // of a sequential create
  // Of a set, or a create. A create's `mzxid` and times are known only if it is alone or beside a
  // set.
  NodeStat stat;
};

// The answer to a transaction. Unless `code` is kOk, no step applied.
struct Verdict {
  Code code = Code::kOk;
  std::size_t culprit = 0;  // the step that failed
  std::vector<OpResult> results = {};
  // If more is known than the code, the error for the culprit.
  absl::Status explanation = absl::OkStatus();
};

// `code`, as an error about the record at `path`.
absl::Status ToStatus(Code code, std::string_view path);
// Whether the request was turned away whole, for a reason that has nothing to do with its paths.
bool IsAboutSession(Code code);

// An error if a server's transactions have reached numbers that are too high for revisions.
absl::Status CheckZxid(std::int64_t zxid);
// Versions are 32 bits, and wrap. A store sees them unsigned.
Version ToVersion(std::int32_t version);
Stat ToStat(const NodeStat& node, SessionId reader);
// The number that the next sequential child would get.
std::int64_t NextSequenceOf(const NodeStat& node);

// Translates between a store's paths and the server's. The C client can too, but the side
// connection and the ensemble's configuration need the server's.
class Chroot {
 public:
  // "/a/b", or empty.
  explicit Chroot(std::string prefix) : prefix_(std::move(prefix)) {}

  std::size_t size() const { return prefix_.size(); }
  std::string ToServer(std::string_view path) const;
  std::vector<std::string> ToServer(const std::vector<std::string>& paths) const;
  // For a sequential put, whose path may end in a slash.
  std::string PrefixToServer(std::string_view path) const {
    return prefix_.empty() ? std::string(path) : prefix_ + std::string(path);
  }
  // Empty if `path` lies outside.
  std::string_view FromServer(std::string_view path) const;

  // Whether the store's `path` is part of "/zookeeper".
  bool IsSystem(std::string_view path) const;
  // Whether it is left out of listings and scans: the system's, or a stamp.
  bool Hides(std::string_view path) const;

 private:
  std::string prefix_;
};

}  // namespace metastore::internal::zk
