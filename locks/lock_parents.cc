#include "locks/lock_parents.h"

#include <algorithm>

#include "core/path.h"

namespace metastore::internal {
namespace {

constexpr const char* kParentsKey = "lockParents";
// Past either limit the field becomes null, which means that a lock may be anywhere.
constexpr std::size_t kMaxParents = 16;
constexpr std::size_t kMaxParentBytes = 2048;

Background WriteParents(std::shared_ptr<StoreCore> core, std::shared_ptr<bool> failed) {
  // Yield first, because any request can end the session, and the caller may go on to use it.
  (void)co_await Sleep(*core->loop(), Duration::zero());
  const std::shared_ptr<Session> session = core->dispatcher().route().session;
  if (core->closed() || !session || !session->full().ok()) co_return;
  const Json& wanted = core->client().member[kParentsKey];
  // The session's copy has the field even if its write failed.
  if (!*failed && session->member()[kParentsKey].Dump() == wanted.Dump()) co_return;
  // No lock rests on this, so none waits for it or fails with it.
  Future<void> writing = session->UpdateMemberRecord(kParentsKey, wanted);
  const absl::Status written = co_await writing;
  *failed = !written.ok();
}

}  // namespace

bool MayLock(const Json& member, std::string_view path) {
  const Json& parents = member[kParentsKey];
  return parents.is_null() || std::ranges::any_of(parents.elements(), [path](const Json& parent) {
           return parent.AsString() == ParentOf(path);
         });
}

void LockParents::NoteLock(std::string_view path) {
  const auto overflowed = [this] {
    return parents_.size() > kMaxParents || bytes_ > kMaxParentBytes;
  };
  const std::string_view parent = ParentOf(path);
  if (overflowed() || parents_.contains(parent)) return;
  parents_.emplace(parent);
  bytes_ += parent.size();
  const std::vector<std::string> listed(parents_.begin(), parents_.end());
  core_.client().member.Set(kParentsKey, overflowed() ? Json() : Json::Array(listed));
  Publish();
}

void LockParents::Publish() {
  if (!parents_.empty() && !core_.options().read_only) {
    WriteParents(core_.shared_from_this(), failed_);
  }
}

void LockParents::Recheck() {
  if (*failed_) Publish();
}

}  // namespace metastore::internal
