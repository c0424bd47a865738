#include "core/admission.h"

#include <fmt/core.h>
#include <metastore/error.h>

#include "core/store_core.h"
#include "core/text.h"

namespace metastore::internal {

absl::Status Admission::Admit(std::size_t bytes) {
  if (closed_) return StoreClosed();
  if (const std::size_t waiting = callbacks_.backlog(); waiting >= options_.max_pending_calls) {
    return MakeError(
        Error::kOverloaded,
        fmt::format(
            "{} results wait for their callbacks; let those run, or raise max_pending_calls",
            FormatCount(waiting)));
  }
  const std::size_t calls = calls_.fetch_add(1, std::memory_order_relaxed);
  const std::size_t before = bytes_.fetch_add(bytes, std::memory_order_relaxed);
  const bool too_large = bytes != 0 && before != 0 && before + bytes > options_.max_pending_bytes;
  if (calls < options_.max_pending_calls && !too_large) return absl::OkStatus();
  Discharge(bytes);
  return MakeError(Error::kOverloaded,
                   fmt::format("{} calls with {} bytes are pending; wait for some, or raise {}",
                               FormatCount(calls), FormatCount(before),
                               too_large ? "max_pending_bytes" : "max_pending_calls"));
}

void Admission::Discharge(std::size_t bytes) {
  calls_.fetch_sub(1, std::memory_order_relaxed);
  bytes_.fetch_sub(bytes, std::memory_order_relaxed);
}

}  // namespace metastore::internal
