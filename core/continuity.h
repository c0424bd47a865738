// What keeps fencing tokens rising when the data moves, or when a store goes back in time.
#pragma once

#include <metastore/record.h>

#include <cstdint>
#include <string>
#include <string_view>

namespace metastore::internal {

// A token is `epoch << kRevisionBits | revision`, where the epoch counts migrations, restores and
// raises.
inline constexpr int kRevisionBits = 53;
inline constexpr std::uint32_t kMaxEpoch = (1U << (63 - kRevisionBits)) - 1;
// The top of each epoch is kept for the tokens of queued locks that a migration has moved.
inline constexpr std::int64_t kTokensBetweenStores = std::int64_t{1} << 44;
inline constexpr std::int64_t kRevisionLimit =
    (std::int64_t{1} << kRevisionBits) - 1 - kTokensBetweenStores;

inline std::uint32_t EpochOf(Token token) { return token >> kRevisionBits; }
inline Token LastTokenOf(std::uint32_t epoch) {
  return Token{epoch} << kRevisionBits | ((Token{1} << kRevisionBits) - 1);
}

// Whether the store still has the history that this client has seen of it. Belongs to the loop.
class Continuity {
 public:
  // How often it turned out to be wiped, restored or replaced. What was learned under a lower count
  // may never have happened in the store as it is now.
  std::uint64_t breaks() const { return breaks_; }
  // What showed the latest break.
  const std::string& cause() const { return cause_; }
  // A token of a lower epoch could be below one that was handed out, so none may be granted.
  std::uint32_t least_epoch() const { return least_epoch_; }
  // kCorrupt, with the cause and the remedy, while the store's epoch is below the least one.
  absl::Status CheckTokensRise() const;
  // The cause of the latest break, with the remedy if one is needed.
  std::string Explain() const;

  void SetEpoch(std::uint32_t epoch);
  void RequireEpoch(std::uint32_t epoch) { least_epoch_ = std::max(least_epoch_, epoch); }
  // Other clients may have had higher tokens than this one saw, so it is not enough for a restored
  // store's revisions to catch up. Only a new epoch is sure to be above them all.
  void RequireNewEpoch() { RequireEpoch(highest_epoch_ + 1); }
  void CountBreak(std::string_view evidence);

 private:
  std::uint64_t breaks_ = 0;
  std::string cause_;
  std::uint32_t least_epoch_ = 0;
  std::uint32_t epoch_ = 0;
  std::uint32_t highest_epoch_ = 0;
};

}  // namespace metastore::internal
