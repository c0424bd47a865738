// LockHandle, which carries users' calls to a LockBase on the loop.
#include "locks/lock_base.h"

namespace metastore {

std::string_view Name(LockState state) {
  switch (state) {
    case LockState::kHeld:
      return "held";
    case LockState::kSuspended:
      return "suspended";
    case LockState::kLost:
      return "lost";
    case LockState::kReleased:
      return "released";
  }
  return "unknown";
}

LockHandle& LockHandle::operator=(LockHandle&& other) noexcept {
  LockHandle replaced(std::move(other));
  impl_.swap(replaced.impl_);
  return *this;
}

LockHandle::~LockHandle() {
  if (!impl_) return;
  impl_->Disown();
  if (impl_->finished()) return;
  internal::ReleaseAtEndOfScope(impl_->core(), [impl = impl_] { return impl->Release(); });
}

std::string_view LockHandle::path() const { return impl_ ? impl_->path() : std::string_view(); }

LockState LockHandle::state() const { return impl_ ? impl_->state() : LockState::kReleased; }

std::optional<Token> LockHandle::ValidToken() const {
  return impl_ ? impl_->ValidToken() : std::nullopt;
}

Subscription LockHandle::OnChange(std::function<void(const LockEvent&)> listener) const {
  if (impl_) return impl_->publisher().Subscribe(impl_->core(), std::move(listener));
  listener({LockState::kReleased, 0, ""});
  return {};
}

Future<void> LockHandle::Ended() const {
  if (!impl_) return internal::Succeeded();
  return impl_->core().RunAlways([impl = impl_] { return impl->Ended(); });
}

Future<Written> LockHandle::Put(std::string_view path, std::string value,
                                PutOptions options) const {
  return internal::GuardedPut(impl_, path, std::move(value), options);
}

Future<void> LockHandle::Delete(std::string_view path, DeleteOptions options) const {
  return internal::GuardedDelete(impl_, path, options);
}

Future<std::vector<Written>> LockHandle::Commit(const Transaction& transaction,
                                                CommitOptions options) const {
  return internal::GuardedCommit(impl_, transaction, options);
}

Future<void> LockHandle::DeleteTree(std::string_view path) const {
  return internal::GuardedDeleteTree(impl_, path);
}

Future<void> LockHandle::Release() const {
  if (!impl_) return internal::Succeeded();
  impl_->Disown();
  return impl_->core().RunAlways([impl = impl_] { return impl->Release(); });
}

}  // namespace metastore
