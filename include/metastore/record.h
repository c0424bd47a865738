// Records, their versions, and the events that report their changes.
#pragma once

#include <absl/status/statusor.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace metastore {

// One rule holds on every backend, so that whatever is written can be migrated.
inline constexpr std::size_t kMaxValueBytes = 1'000'000;
inline constexpr std::size_t kMaxPathBytes = 4096;

// A path is absolute UTF-8, with no empty, "." or ".." segment and no trailing slash. It holds
// no control character, and nothing from U+D800 to U+F8FF or above U+FFEF (so no emoji).
absl::Status ValidatePath(std::string_view path);

// Names one state of one record, for compare-and-set. Versions have no order, and a record that is
// deleted and created again may repeat one. A version read just before a migration still matches
// after it, if its record is unchanged.
class Version {
 public:
  Version() = default;
  // For backends, which leave `epoch` to the store.
  explicit Version(std::int64_t number, std::uint32_t epoch = 0) : number_(number), epoch_(epoch) {}

  // Reads what ToString wrote.
  static absl::StatusOr<Version> Parse(std::string_view text);
  std::string ToString() const;

  // The backend's own number.
  std::int64_t number() const { return number_; }
  // How many migrations and restores the data had been through.
  std::uint32_t epoch() const { return epoch_; }

  friend bool operator==(const Version&, const Version&) = default;

 private:
  std::int64_t number_ = 0;
  std::uint32_t epoch_ = 0;
};

// A fencing token: positive, and larger for each later holder of one lock.
using Token = std::int64_t;

// Names a session within one store. Never 0.
using SessionId = std::uint64_t;

struct Stat {
  Version version;
  // Positive, and larger after each write to this path, even across a delete or a migration.
  std::int64_t revision = 0;
  // The session that an ephemeral record ends with; 0 for a persistent record.
  SessionId session = 0;
  bool ephemeral = false;
  // The record is ephemeral and this store made it. What that proves depends on the Scope.
  bool created_by_self = false;
  // The record is ephemeral, and bound to the session that read or wrote it.
  bool in_this_session = false;
  // The value is empty, and was stored as "no data", which ZooKeeper's other clients can tell.
  bool null_value = false;
  // By the server's clock, where it keeps such times. They start anew in a migration's target.
  std::optional<std::chrono::system_clock::time_point> created = std::nullopt;
  std::optional<std::chrono::system_clock::time_point> modified = std::nullopt;
  // In the outcome of a put: so many of its nearest ancestors are known to have been created by it.
  int made_parents = 0;
};

// What `created_by_self` means.
enum class Scope {
  kSession,   // this session owns the record (ZooKeeper, etcd)
  kIdentity,  // this store wrote it, perhaps in a session that has died (Oxia)
};

struct Record {
  std::string value;
  Stat stat;
};

// The outcome of a put. `path` has its number if the put was sequential.
struct Written {
  std::string path;
  Stat stat;
};

enum class EventType {
  kCreated,
  kModified,
  kDeleted,
  kChildrenChanged,  // follows a child's kCreated or kDeleted
  kResync,           // events at or below `path` may have been missed: read again
};

struct Event {
  EventType type = EventType::kResync;
  std::string path;

  friend bool operator==(const Event&, const Event&) = default;
};

// A stable name in lower case, such as "children_changed".
std::string_view Name(EventType type);

}  // namespace metastore
