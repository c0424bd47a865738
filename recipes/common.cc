#include "recipes/common.h"

#include <fmt/core.h>

#include "core/path.h"
#include "core/text.h"

namespace metastore::internal {

std::shared_ptr<Executor> CallbacksOf(const Store& store) {
  return StoreAccess::CoreOf(store)->callbacks();
}

absl::Status CheckUserPath(std::string_view path) {
  if (absl::Status valid = ValidatePath(path); !valid.ok()) return valid;
  if (!IsPrivate(path)) return absl::OkStatus();
  return MakeError(Error::kInvalidArgument,
                   fmt::format("{} belongs to the library; choose a path outside {}", Quote(path),
                               kPrivateRoot));
}

bool IsBlank(const Record& record) { return record.value.empty() && !record.stat.ephemeral; }

absl::StatusOr<Erased> Decode(Decoder decoder, std::string_view path, const Record& record) {
  absl::StatusOr<Erased> decoded;
  try {
    decoded = decoder(record);
  } catch (...) {
    decoded = CurrentExceptionAsStatus();
  }
  if (decoded.ok()) return decoded;
  return MakeError(Error::kCorrupt, fmt::format("cannot read {}: {}; rewrite the record", path,
                                                Printable(MessageOf(decoded.status()))));
}

absl::Status Unsettled(std::string_view what, const absl::Status& cause) {
  return MakeError(Error::kOutcomeUnknown, fmt::format("{}: {}", what, MessageOf(cause)));
}

}  // namespace metastore::internal
