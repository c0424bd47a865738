// ResourceLock and LockManager, which carry users' calls to the locks on the loop.
#include <metastore/resource_lock.h>

#include <algorithm>

#include "core/path.h"
#include "locks/resource_lock_impl.h"
#include "locks/waiting_acquire.h"

namespace metastore {
namespace internal {
namespace {

constexpr std::size_t kReadsPerPage = 1000;

Future<ResourceLock> Acquire(std::shared_ptr<ResourceLockImpl> lock, AcquireOptions options,
                             TakeoverRule rule) {
  const absl::Status granted = co_await lock->Acquire(options, std::move(rule));
  METASTORE_CO_CHECK(granted);
  co_return LockAccess::Wrap<ResourceLock>(lock);
}

Future<std::optional<std::string>> ReadHolder(std::shared_ptr<StoreCore> core, std::string path,
                                              ReadOptions options) {
  auto found = co_await core->Get(std::move(path), options);
  METASTORE_CO_CHECK(found);
  std::optional<std::string> value;
  if (*found && (*found)->stat.ephemeral) value = std::move((*found)->value);
  co_return value;
}

// Children include implied parents, such as a folder of other locks.
Future<std::vector<std::string>> ListHeld(std::shared_ptr<StoreCore> core, std::string parent,
                                          ReadOptions options) {
  const Time deadline = core->DeadlineFor(options.timeout);
  auto names = co_await core->Children(parent, options);
  METASTORE_CO_CHECK(names);
  std::vector<std::string> held;
  for (std::size_t first = 0; first < names->size(); first += kReadsPerPage) {
    options.timeout = deadline - core->loop()->Now();
    std::vector<Future<std::optional<Record>>> reads;
    for (std::size_t i = first; i < std::min(first + kReadsPerPage, names->size()); ++i) {
      reads.push_back(core->Get(JoinPath(parent, (*names)[i]), options));
    }
    for (std::size_t i = 0; i < reads.size(); ++i) {
      Future<std::optional<Record>>& read = reads[i];
      const auto found = co_await read;
      METASTORE_CO_CHECK(found);
      if (*found && (*found)->stat.ephemeral) held.push_back(std::move((*names)[first + i]));
    }
  }
  co_return held;
}

Future<void> CloseGroup(ResourceLockGroup& group) {
  group.closed = true;
  group.closing.Notify();
  // Each with whether it holds, asked once: the answer can change with the clock.
  std::vector<std::pair<bool, std::shared_ptr<LockBase>>> impls;
  impls.reserve(group.locks.size());
  for (ResourceLockImpl* lock : group.locks) {
    impls.emplace_back(lock->ValidToken().has_value(),
                       std::static_pointer_cast<LockBase>(lock->shared_from_this()));
  }
  // Not in the order of their addresses, so that a simulation repeats. Those who wait go first,
  // or the release of a holder would let them in.
  std::ranges::sort(impls, {}, [](const auto& entry) {
    return std::pair<bool, const std::string&>(entry.first, entry.second->path());
  });
  std::vector<Future<void>> releases;
  releases.reserve(impls.size());
  for (const auto& [held, impl] : impls) releases.push_back(impl->Release());
  return AllOf(std::move(releases));
}

}  // namespace

}  // namespace internal

using internal::StoreAccess;

Future<void> ResourceLock::UpdateValue(std::string value) const {
  if (!impl()) return Future<void>::Ready(MakeError(Error::kLockLost, "no lock is held"));
  internal::StoreCore& core = impl()->core();
  if (absl::Status valid = internal::CheckLockRecord(core, path(), value); !valid.ok()) {
    return core.Refuse<void>(std::move(valid));
  }
  const std::size_t bytes = path().size() + value.size();
  auto update = [lock = std::static_pointer_cast<internal::ResourceLockImpl>(impl()),
                 value = std::move(value)]() mutable {
    return lock->UpdateValue(std::move(value));
  };
  return core.Run(std::move(update), bytes);
}

LockManager::LockManager(Store store)
    : store_(std::move(store)), group_(std::make_shared<internal::ResourceLockGroup>()) {}

Future<ResourceLock> LockManager::Acquire(std::string_view path, std::string value,
                                          AcquireOptions options, TakeoverRule rule,
                                          std::stop_token cancel) const {
  const auto& core = StoreAccess::CoreOf(store_);
  if (absl::Status valid = internal::CheckLockRecord(*core, path, value); !valid.ok()) {
    return core->Refuse<ResourceLock>(std::move(valid));
  }
  const std::size_t bytes = path.size() + value.size();
  if (options.wait > Duration::zero() || cancel.stop_possible()) {
    auto waiter = std::make_shared<internal::WaitingAcquire>(core, std::string(path),
                                                             std::move(value), group_);
    auto wait = [waiter, options, rule = std::move(rule), cancel = std::move(cancel)]() mutable {
      return waiter->Acquire(options, std::move(rule), std::move(cancel));
    };
    return core->Run(std::move(wait), bytes);
  }
  auto lock = std::make_shared<internal::ResourceLockImpl>(core, std::string(path),
                                                           std::move(value), group_);
  auto acquire = [lock, group = group_, options, rule = std::move(rule)]() mutable {
    if (group->closed) return Future<ResourceLock>::Ready(internal::ManagerClosed());
    return internal::Acquire(lock, options, std::move(rule));
  };
  return core->Run(std::move(acquire), bytes);
}

Future<std::optional<std::string>> LockManager::Read(std::string_view path,
                                                     ReadOptions options) const {
  const auto& core = StoreAccess::CoreOf(store_);
  if (absl::Status valid = ValidatePath(path); !valid.ok()) {
    return core->Refuse<std::optional<std::string>>(std::move(valid));
  }
  return core->Run([core, path = std::string(path), options] {
    return internal::ReadHolder(core, path, options);
  });
}

Future<std::vector<std::string>> LockManager::List(std::string_view parent,
                                                   ReadOptions options) const {
  const auto& core = StoreAccess::CoreOf(store_);
  if (absl::Status valid = ValidatePath(parent); !valid.ok()) {
    return core->Refuse<std::vector<std::string>>(std::move(valid));
  }
  return core->Run([core, parent = std::string(parent), options] {
    return internal::ListHeld(core, parent, options);
  });
}

Future<void> LockManager::Close() const {
  return StoreAccess::CoreOf(store_)->RunAlways(
      [group = group_] { return internal::CloseGroup(*group); });
}

}  // namespace metastore
