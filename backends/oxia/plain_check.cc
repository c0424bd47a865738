#include "backends/oxia/plain_check.h"

#include <algorithm>
#include <utility>
#include <vector>

namespace metastore::internal::oxia {
namespace {

// The check takes three calls to each shard, which cost about as much as searching for these.
constexpr std::size_t kFewestPutsToCheck = 16;
constexpr std::uint64_t kSearchesBeforeSurvey = 500;
// A survey is given up before it has cost more than the searches so far.
constexpr std::uint64_t kListedKeysPerSearch = 32;

}  // namespace

Future<bool> PlainCheck::Passes(std::size_t puts, bool overwrites) {
  if (puts < kFewestPutsToCheck || mixed_ || notifications_.heard_placed()) co_return false;
  if (!surveyed()) {
    searched_ += puts;
    if (!surveying_ && searched_ >= std::max(kSearchesBeforeSurvey, 2 * searched_at_survey_)) {
      searched_at_survey_ = searched_;
      locator_.keys().router().Track(Survey(searched_ * kListedKeysPerSearch));
    }
    co_return false;
  }

  Future<void> catching_up = notifications_.CatchUp();
  absl::StatusOr<IndexEntries> indexes = IndexEntries();
  if (overwrites) indexes = co_await locator_.ListIndexes(kAllHashes);
  const absl::Status caught_up = co_await catching_up;
  if (indexes.ok() && !indexes->empty()) mixed_ = true;
  co_return caught_up.ok() && indexes.ok() && !mixed_ && !notifications_.heard_placed() &&
      surveyed();
}

// Notifications start before the listing starts, so a record that the listing misses is heard of.
Future<void> PlainCheck::Survey(std::uint64_t most_keys) {
  surveying_ = true;
  absl::Status status = co_await notifications_.Armed();
  const std::uint64_t gaps = notifications_.gaps();
  std::uint64_t listed = 0;
  const Keyspace::ItemHandler look = [&](const std::vector<Item>& items) {
    listed += items.size();
    mixed_ |= std::ranges::any_of(items, &Item::placed);
    return Future<void>::Ready(mixed_ || listed > most_keys
                                   ? MakeError(Error::kCancelled, "the survey is given up")
                                   : absl::OkStatus());
  };
  if (status.ok()) status = co_await locator_.keys().Scan(KeyRange(), /*values=*/false, look);
  if (status.ok()) {
    surveyed_at_gaps_ = gaps;
    searched_ = searched_at_survey_ = 0;
  }
  surveying_ = false;
  co_return absl::OkStatus();
}

}  // namespace metastore::internal::oxia
