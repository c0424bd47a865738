#include <fmt/core.h>
#include <metastore/error.h>
#include <metastore/record.h>

#include "core/text.h"

namespace metastore {
absl::StatusOr<Version> Version::Parse(std::string_view text) {
  std::string_view rest = internal::Trim(text);
  std::optional<decltype(epoch_)> epoch = 0;
  if (const std::size_t colon = rest.find(':'); colon != std::string_view::npos) {
    epoch = internal::ParseNumber<decltype(epoch_)>(rest.substr(0, colon));
    rest.remove_prefix(colon + 1);
  }
  if (const auto number = internal::ParseNumber<decltype(number_)>(rest); epoch && number) {
    Version version;
    version.epoch_ = *epoch;
    version.number_ = *number;
    return version;
  }
  return MakeError(
      Error::kInvalidArgument,
      fmt::format("bad version {}: give one that a read or a put returned", internal::Quote(text)));
}

std::string Version::ToString() const {
  return epoch_ == 0 ? std::to_string(number_) : fmt::format("{}:{}", epoch_, number_);
}

std::string_view Name(EventType type) {
  switch (type) {
    case EventType::kCreated:
      return "created";
    case EventType::kModified:
      return "modified";
    case EventType::kDeleted:
      return "deleted";
    case EventType::kChildrenChanged:
      return "children_changed";
    case EventType::kResync:
      break;
  }
  return "resync";
}

}  // namespace metastore
