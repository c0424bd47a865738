// Calls that wait for something to become true in the store. All of it belongs to the loop.
#pragma once

#include <metastore/queued_lock.h>

#include <functional>
#include <memory>
#include <stop_token>
#include <string>

#include "core/store_core.h"

namespace metastore::internal {

// Reads the store, and says whether the wait is over. It must read fresh.
using Look = std::function<Future<bool>()>;

// The calls that wait for changes at or below one path. They share a watch, which starts when the
// first of them has to wait and ends with this object. Must be owned by a std::shared_ptr.
class PathWaiters : public std::enable_shared_from_this<PathWaiters> {
 public:
  PathWaiters(std::shared_ptr<StoreCore> core, std::string path)
      : core_(std::move(core)), path_(std::move(path)) {}

  // Runs `look` now and after each change, one at a time, until it says true. Gives false if
  // `options.wait` runs out. The first answer must come within `options.timeout`; after that,
  // outages are waited out. A look may still be running when this completes, so it must own all
  // that it uses.
  Future<bool> Until(Look look, WaitOptions options, std::stop_token cancel);

 private:
  class Waiter;

  void StartWatch();

  const std::shared_ptr<StoreCore> core_;
  const std::string path_;
  std::optional<Subscription> watch_;
  Fanout<> changes_;
};

}  // namespace metastore::internal
