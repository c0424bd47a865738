// What the recipes share.
#pragma once

#include <metastore/serializer.h>

#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "core/store_core.h"

namespace metastore::internal {

// Refuses a path that is malformed or belongs to the library.
absl::Status CheckUserPath(std::string_view path);

// Whether `record` cannot be told from an implied parent, which some backends do not show.
bool IsBlank(const Record& record);

// What `decoder` makes of the record. An error or exception becomes kCorrupt, naming `path`.
absl::StatusOr<Erased> Decode(Decoder decoder, std::string_view path, const Record& record);

// kOutcomeUnknown, for a call that failed with `cause` after it may have changed something.
absl::Status Unsettled(std::string_view what, const absl::Status& cause);

// kCorrupt, naming `path`, if the store was wiped or restored since Continuity::breaks was
// `breaks`.
absl::Status CheckSameHistory(StoreCore& core, std::uint64_t breaks, std::string_view path);

// Sends a delete, again if its reply is lost, and takes a missing record for success. It is for a
// path that is never used again, so that a delete which lands late does no harm.
Future<void> EnsureDeleted(std::shared_ptr<StoreCore> core, WriteCall call);

// A pointer to `part` for users' handles. It keeps `store` open, and its last copy has the loop
// call the part's Stop. The part's own tasks use the plain pointer.
template <typename Part>
std::shared_ptr<Part> RunningWhileHeld(const Store& store, std::shared_ptr<Part> part) {
  Part* const address = part.get();
  struct Holder {
    Holder(Store open, std::shared_ptr<Part> running)
        : store(std::move(open)), part(std::move(running)) {}
    Holder(const Holder&) = delete;
    Holder& operator=(const Holder&) = delete;
    ~Holder() {
      StoreAccess::CoreOf(store)->loop()->Post([stopped = std::move(part)] { stopped->Stop(); });
    }

    Store store;
    std::shared_ptr<Part> part;
  };
  return {std::make_shared<Holder>(store, std::move(part)), address};
}

}  // namespace metastore::internal
