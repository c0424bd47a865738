// Tells whether the store at a URL is still the one that a client knew, from session to session.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "core/store_core.h"

namespace metastore::internal {

// A random value, which the first writer creates. It goes when the store is wiped.
inline constexpr const char* kIdentityPath = "/.metastore/identity";

struct StoreFacts {
  StoreFacts() = default;

  // As SessionInfo::cluster.
  std::string cluster;
  // The value at kIdentityPath: empty if there is none, and nullopt if it may not be read.
  std::optional<std::string> identity;
  std::uint32_t epoch = 0;
  // Of a store that is known, the highest revision seen. Of one that is found, that of a write made
  // since. 0 if there is none, or if revisions of different paths cannot be compared.
  std::int64_t revision = 0;
};

// What shows that `found` does not continue the history of `known`; empty if nothing does.
std::string EvidenceOfBreak(const StoreFacts& known, const StoreFacts& found);

// Belongs to the loop.
class KnownStore {
 public:
  explicit KnownStore(std::shared_ptr<StoreCore> core) : core_(std::move(core)) {}

  // What `session` finds, apart from the epoch. Only the first call for a session asks the server.
  Future<StoreFacts> Inspect(std::shared_ptr<Session> session) const;
  // Reports a break to the core if there is one, and from then on knows the store as it was found.
  void Compare(const std::shared_ptr<Session>& session, StoreFacts found);
  // Call when a session has ended.
  void Leave(const std::shared_ptr<Session>& session);

  // kCorrupt while the URL leads to an unrelated cluster, which this client must not write to.
  absl::Status CheckWritable(const Url& url) const;

 private:
  std::shared_ptr<StoreCore> core_;
  StoreFacts known_;
  // The epoch that the store had when `known_.revision` was seen.
  std::uint32_t epoch_of_revision_ = 0;
  // The session that was compared last.
  std::weak_ptr<Session> session_;
  // The store that this client had, while its URL leads to an unrelated one.
  std::optional<StoreFacts> own_;
};

}  // namespace metastore::internal
