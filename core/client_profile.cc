#include "core/client_profile.h"

#include <metastore/error.h>
#include "core/credentials.h"
#include "core/fork.h"
#include "core/retry.h"

namespace metastore::internal {

ClientProfile::ClientProfile(Options given) : options(std::move(given)), log(options.logger) {
  if (!options.loop) options.loop = NewEventLoop();
  // Even if it stays empty: its absence marks a client of release 0.1.0.
  member.Set("capabilities", Json::Array());
  // This client obeys evictions, and lists the parents of its resource locks as it takes them.
  member.Set("release", METASTORE_RELEASE).Set("evictable", true).Set("lockParents", Json::Array());
}

absl::StatusOr<Url> CheckOpening(std::string_view url, const Options& options) {
  const auto in_range = [](Duration duration) {
    return duration >= milliseconds(1) && duration <= std::chrono::hours(24 * 20);
  };
  if (!in_range(options.timeout) || !in_range(options.session_timeout)) {
    return MakeError(Error::kInvalidArgument,
                     "the timeout and the session timeout must be from 1ms to 20 days");
  }
  if (options.name.size() > 1000) {
    return MakeError(Error::kInvalidArgument, "the client's name is longer than 1,000 bytes");
  }
  if (IsInherited(options.loop.get()) || IsInherited(options.callbacks.get())) {
    return MakeError(Error::kInvalidArgument,
                     "the options name an event loop from before fork(), whose thread stayed with "
                     "the parent; make one in this process");
  }
  absl::StatusOr<Url> parsed = Url::Parse(url);
  if (!parsed.ok()) return parsed;
  const absl::StatusOr<Credentials> credentials = CredentialsFor(*parsed, options);
  if (!credentials.ok()) return credentials.status();
  return parsed;
}

}  // namespace metastore::internal
