// A resource lock's record holds only its caller's bytes, so it looks like any ephemeral record.
// To let an operator tell the two apart, the member record lists the parents of a store's resource
// locks. That costs one write for each parent, and none for each lock.
#pragma once

#include <functional>
#include <memory>
#include <set>
#include <string>
#include <string_view>

#include "core/store_core.h"

namespace metastore::internal {

// Whether the client whose member record is `member` may have a resource lock at `path`.
bool MayLock(const Json& member, std::string_view path);

// Belongs to the loop.
class LockParents {
 public:
  explicit LockParents(StoreCore& core) : core_(core) {}

  void NoteLock(std::string_view path);
  // Brings the present session's member record up to date, in the background.
  void Publish();
  // Publishes again if the latest write failed.
  void Recheck();

 private:
  StoreCore& core_;
  std::set<std::string, std::less<>> parents_;
  std::size_t bytes_ = 0;
  // Shared with the writes, which may outlive this.
  const std::shared_ptr<bool> failed_ = std::make_shared<bool>(false);
};

}  // namespace metastore::internal
