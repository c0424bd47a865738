#include "core/continuity.h"

#include <fmt/core.h>
#include <metastore/error.h>

#include "core/text.h"

namespace metastore::internal {

absl::Status Continuity::CheckTokensRise() const {
  if (epoch_ >= least_epoch_) return absl::OkStatus();
  if (least_epoch_ > kMaxEpoch) {
    return MakeError(Error::kOverloaded,
                     fmt::format("fencing tokens are used up, after {} moves, restores and raises; "
                                 "copy the records to a new store, and reset all that checks them",
                                 FormatCount(kMaxEpoch)));
  }
  return MakeError(Error::kCorrupt,
                   fmt::format("{}, so fencing tokens could go back; run `metastore tokens raise "
                               "--above {}` on it",
                               cause_, LastTokenOf(least_epoch_ - 1)));
}

std::string Continuity::Explain() const {
  const absl::Status tokens = CheckTokensRise();
  return tokens.ok() ? cause_ : MessageOf(tokens);
}

void Continuity::SetEpoch(std::uint32_t epoch) {
  epoch_ = epoch;
  highest_epoch_ = std::max(highest_epoch_, epoch);
}

void Continuity::CountBreak(std::string_view evidence) {
  ++breaks_;
  cause_ = fmt::format("the store was wiped, restored or replaced ({})", evidence);
}

}  // namespace metastore::internal
