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

absl::Status CheckSameHistory(StoreCore& core, std::uint64_t breaks, std::string_view path) {
  if (core.continuity().breaks() == breaks) return absl::OkStatus();
  return MakeError(Error::kCorrupt, fmt::format("{} may have gone back to an earlier state: {}",
                                                Quote(path), core.continuity().cause()));
}

Future<void> EnsureDeleted(std::shared_ptr<StoreCore> core, WriteCall call) {
  const Time deadline = core->DeadlineFor();
  Backoff backoff(kRequestRetry);
  absl::Status doubt;
  while (true) {
    call.timeout = deadline - core->loop()->Now();
    Future<Written> deleting = core->Submit(call);
    const Result<Written> deleted = co_await deleting;
    if (deleted.ok() || ErrorOf(deleted) == Error::kNotFound) co_return absl::OkStatus();
    if (ErrorOf(deleted) != Error::kOutcomeUnknown) co_return doubt.ok() ? deleted.status() : doubt;
    doubt = deleted.status();
    (void)co_await core->Sleep(backoff.Next(*core->loop()));
  }
}

}  // namespace metastore::internal
