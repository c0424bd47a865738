// Spares large batches of puts the search for their records.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "backends/oxia/locator.h"
#include "backends/oxia/notifications.h"

namespace metastore::internal::oxia {

// Looking for a key on every shard costs the servers several times what its put does, and most
// namespaces have no placed or indexed record at all. To know that, a session lists all keys once,
// and from then on sees in the notifications whether one is placed. Notifications lag, and do not
// show index entries, so each batch still asks every shard, but not for each key.
class PlainCheck {
 public:
  PlainCheck(Locator& locator, NotificationStreams& notifications)
      : locator_(locator), notifications_(notifications) {}

  // True if no write that was done before the call has left a record placed, nor one indexed if the
  // puts may overwrite. False if that is not so, or searching for so many `puts` is cheaper than
  // finding out. The future never fails.
  Future<bool> Passes(std::size_t puts, bool overwrites);

 private:
  bool surveyed() const { return surveyed_at_gaps_ == notifications_.gaps(); }
  Future<void> Survey(std::uint64_t most_keys);

  Locator& locator_;
  NotificationStreams& notifications_;
  // A placed or indexed record was met. The session does not ask again.
  bool mixed_ = false;
  // NotificationStreams::gaps at the start of the last survey that found no placed record.
  std::optional<std::uint64_t> surveyed_at_gaps_;
  bool surveying_ = false;
  // Puts that were searched for. A survey starts each time that they have doubled.
  std::uint64_t searched_ = 0;
  std::uint64_t searched_at_survey_ = 0;
};

}  // namespace metastore::internal::oxia
