// A single-node server of Oxia's protocol, for development and tests: `metastore serve`.
//
// It behaves as Oxia does, awkward parts included, so that it hides no fault of a client. It
// differs in that any namespace exists, and that it has no TLS or tokens.
#pragma once

#include <metastore/executor.h>
#include <metastore/log.h>
#include <metastore/stats.h>
#include <metastore/url.h>

#include <absl/status/statusor.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

namespace metastore::internal::server {

inline constexpr int kDefaultShards = 4;
inline constexpr int kMaxShards = 256;

struct ServerOptions {
  ServerOptions() = default;

  // "host:port". Port 0 takes a free one. Beyond loopback, the server warns in the log.
  std::string listen = "127.0.0.1:6648";
  // The folder that keeps the records and sessions; without one they are in memory only. What
  // `rocksdb:FOLDER` holds is the namespace "default".
  std::string data;
  // Of each new namespace; kDefaultShards if unset. One in the folder keeps those that it has.
  std::optional<int> shards;

  // Notifications are trimmed when they are this old, or when a shard has this much of them.
  Duration notification_retention = std::chrono::hours(1);
  std::size_t notification_bytes = std::size_t{16} << 20;
  // Fail calls with the status numbers of Oxia 0.16, not with the details of 0.17.
  bool old_errors = false;
  // Fails if the disk lacks room for so many more bytes. By default it asks the disk of `data`.
  std::function<absl::Status(std::uint64_t bytes)> check_room;

  Log log;
};

// Reads an address to listen on, such as "127.0.0.1:6648" or "[::1]:0". Or kInvalidArgument.
absl::StatusOr<HostPort> ParseListen(std::string_view listen);

// Counts run from the server's start.
struct ServerStats {
  // From a request's arrival on the loop until its reply is on its way, the disk included.
  Histogram read_microseconds;
  Histogram write_microseconds;
  // Operations in each request.
  Histogram read_batch_sizes;
  Histogram write_batch_sizes;
  // Calls that failed, by gRPC's code in lower case.
  std::map<std::string, std::uint64_t> errors;
  // Streams count too.
  std::uint64_t open_calls = 0;
  // A client has one on each shard that holds its ephemeral records.
  std::uint64_t sessions = 0;
  std::uint64_t sessions_expired = 0;
};

// Thread-safe.
class Server {
 public:
  // Returns once clients can connect.
  //   kInvalidArgument: an option is malformed, or the folder is in use or not ours.
  //   kUnavailable:     the address is in use.
  //   kCorrupt:         the folder is damaged.
  //   kUnsupported:     `data` is set, and RocksDB is not built in or a later release wrote it.
  static absl::StatusOr<std::unique_ptr<Server>> Start(const ServerOptions& options);

  // Stops.
  virtual ~Server() = default;

  // "host:port", with the port that it really listens on.
  virtual const std::string& address() const = 0;

  // All zero once it has stopped.
  virtual ServerStats Stats() = 0;

  // Ends all calls and closes the folder. Sessions go on if the folder is served again in time.
  // It is idempotent.
  virtual void Stop() = 0;
};

}  // namespace metastore::internal::server
