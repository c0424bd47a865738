#pragma once

#include <metastore/log.h>
#include <metastore/options.h>
#include <metastore/url.h>

#include <string>

#include "core/json.h"

namespace metastore::internal {

// What all of one client's sessions share.
struct ClientProfile {
  // Fills in the loop, if the options have none.
  explicit ClientProfile(Options given);

  Options options;
  Log log;
  // Drawn on the loop, by the first session.
  std::string identity;
  // Fields of each member record, beside those that the session adds.
  Json member = Json::Object();
};

// Parses `url`, and gives kInvalidArgument if it, an option or the credentials file cannot work.
absl::StatusOr<Url> CheckOpening(std::string_view url, const Options& options);

}  // namespace metastore::internal
