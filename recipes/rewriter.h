// Read-modify-write of one record, by compare-and-set.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "core/store_core.h"
#include "recipes/common.h"

namespace metastore::internal {

// Gives the record's next value, or nullopt to leave it as it is. It may be called several times.
using Edit =
    std::function<absl::StatusOr<std::optional<std::string>>(const std::optional<Record>&)>;

// What to do when a write's reply was lost and the record has changed since, by that write or by
// someone else's.
enum class InDoubt {
  kGiveUp,  // kOutcomeUnknown
  kCheck,   // success if the edit now finds nothing to do, and otherwise kOutcomeUnknown
  kRepeat,  // edit again, since applying it twice does no harm
};

// Belongs to the loop. Must be owned by a std::shared_ptr.
class Rewriter : public std::enable_shared_from_this<Rewriter> {
 public:
  explicit Rewriter(std::shared_ptr<StoreCore> core) : core_(std::move(core)) {}

  // Gives the record as the edit left it. Edits of one path run in the order of the calls, so they
  // never conflict with each other. Each has the deadline of an ordinary call.
  Future<std::optional<Record>> Rewrite(std::string path, Edit edit, InDoubt in_doubt);

 private:
  std::shared_ptr<StoreCore> core_;
  std::map<std::string, Slots> turns_;
};

}  // namespace metastore::internal
