#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "core/store_core.h"
#include "migration/control.h"

namespace metastore::internal {

// For a client that has opened the target of a migration by its own URL. The commit is a write to
// the source, and the coordinator may die before it tells the target, so this watches the source.
class SourceWatcher : public std::enable_shared_from_this<SourceWatcher> {
 public:
  // `changed` runs after each look at the source.
  SourceWatcher(std::shared_ptr<StoreCore> core, Marker proposal, std::function<void()> changed)
      : core_(std::move(core)), proposal_(std::move(proposal)), changed_(std::move(changed)) {}

  Background Run();
  void Stop();

  const std::string& attempt() const { return proposal_.attempt; }
  // Whether the source has been read, or has turned out to be out of reach.
  bool has_looked() const { return has_looked_; }
  // The marker that the target must have, once the source shows the commit.
  const std::optional<Marker>& committed() const { return committed_; }

 private:
  void Report();

  const std::shared_ptr<StoreCore> core_;
  const Marker proposal_;
  // Empty once stopped.
  std::function<void()> changed_;
  std::shared_ptr<Session> session_;
  bool has_looked_ = false;
  std::optional<Marker> committed_;
};

}  // namespace metastore::internal
