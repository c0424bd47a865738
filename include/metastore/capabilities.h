// What only some backends can do. docs/capabilities.md says which, and how a migration minds them.
#pragma once

#include <absl/status/statusor.h>

#include <array>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace metastore {

// Later releases may add more at the end.
enum class Capability {
  kGuardedWrites,     // a write through a lock's handle applies only while the lock is held
  kTransactions,      // Store::Commit applies several writes as one
  kOrderedSequences,  // the records of sequential puts appear in the order of their numbers
};

inline constexpr std::array kAllCapabilities = {
    Capability::kGuardedWrites, Capability::kTransactions, Capability::kOrderedSequences};

using Capabilities = std::set<Capability>;

// A stable name in lower case, such as "guarded_writes".
std::string_view Name(Capability capability);
// Reads what Name gave. kInvalidArgument lists the names.
absl::StatusOr<Capability> ParseCapability(std::string_view name);

// The store that a handle's calls go to. A migration changes all of it.
struct StoreInfo {
  StoreInfo() = default;

  std::string url;
  // The URL's scheme, such as "zk".
  std::string backend;
  // Empty if the server does not tell.
  std::string server_version;
  // The stores that have moved and led here, from the one that was opened. Empty if none has.
  std::vector<std::string> forwarded_from;
  Capabilities capabilities;
};

}  // namespace metastore
