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

Future<void> StartWatch(StoreCore& core, std::string path,
                        std::function<void(const Event&)> listener, Subscription& subscription) {
  const Time deadline = core.loop()->Now() + core.options().timeout;
  // This knows why a store is out of reach, which a watch that never starts would not say.
  const absl::Status ready = co_await core.Ready();
  METASTORE_CO_CHECK(ready);

  const absl::Status late =
      MakeError(Error::kTimeout, fmt::format("the store did not start a watch on {} within {}",
                                             path, FormatDuration(core.options().timeout)));
  Promise<void> armed;
  Future<void> started = WithDeadline(*core.loop(), armed.future(), deadline, late);
  subscription = core.Watch(path, std::move(listener), std::move(armed));
  co_return co_await std::move(started);
}

Future<void> Turns::Enter() {
  if (!std::exchange(taken_, true)) return Future<void>::Ready(absl::OkStatus());
  return waiting_.emplace_back().future();
}

void Turns::Leave() {
  taken_ = !waiting_.empty();
  if (!taken_) return;
  Promise<void> next = std::move(waiting_.front());
  waiting_.pop_front();
  next.Set(absl::OkStatus());
}

}  // namespace metastore::internal
