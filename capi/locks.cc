// Taking, following and releasing locks.
#include <metastore/queued_lock.h>

#include <new>

#include "capi/receiver.h"

using namespace metastore;
using namespace metastore::capi;

namespace {

static_assert(METASTORE_RELEASED == Ordinal(LockState::kReleased));

auto AdoptLock(const metastore_store_t* store) {
  return [origin = OriginOf(store)](Outcome& outcome, auto lock) {
    outcome.lock = new metastore_lock{origin, std::move(lock)};
  };
}

using Contend = absl::AnyInvocable<Future<LockHandle>(const Store&, std::string_view path,
                                                      WaitOptions, std::stop_token) const>;

metastore_result_t* JoinQueue(metastore_store_t* store, const char* path, int64_t wait_ms,
                              const metastore_call_options_t* options,
                              const metastore_receiver_t* then, const Contend& contend) {
  const auto start = [&](metastore_store& open) {
    const CallOptions given(options, kTakesTimeout | kTakesCancel);
    return contend(open.store, Path(path), {WaitLimit(wait_ms), given.timeout()}, given.cancel());
  };
  return Call(store, then, start, AdoptLock(store));
}

}  // namespace

metastore_cancel_t* metastore_cancel_new() try {
  return new metastore_cancel();
} catch (const std::bad_alloc&) {
  return nullptr;
}

void metastore_cancel_request(metastore_cancel_t* cancel) {
  if (cancel) cancel->source.request_stop();
}

void metastore_cancel_close(metastore_cancel_t* cancel) { delete cancel; }

metastore_result_t* metastore_lock_exclusive(metastore_store_t* store, const char* path,
                                             int64_t wait_ms,
                                             const metastore_call_options_t* options,
                                             const metastore_receiver_t* then) {
  return JoinQueue(store, path, wait_ms, options, then,
                   [](auto& open, auto at, auto... how) { return Mutex(open, at).Lock(how...); });
}

metastore_result_t* metastore_lock_shared(metastore_store_t* store, const char* path,
                                          int64_t wait_ms, const metastore_call_options_t* options,
                                          const metastore_receiver_t* then) {
  return JoinQueue(store, path, wait_ms, options, then, [](auto& open, auto at, auto... how) {
    return ReadWriteLock(open, at).LockShared(how...);
  });
}

metastore_result_t* metastore_lock_permit(metastore_store_t* store, const char* path, int permits,
                                          int64_t wait_ms, const metastore_call_options_t* options,
                                          const metastore_receiver_t* then) {
  return JoinQueue(store, path, wait_ms, options, then,
                   [permits](auto& open, auto at, auto... how) {
                     return Semaphore(open, at, permits).Acquire(how...);
                   });
}

metastore_result_t* metastore_lock_resource(metastore_store_t* store, const char* path,
                                            const void* value, size_t value_size, int64_t wait_ms,
                                            const metastore_call_options_t* options,
                                            const metastore_receiver_t* then) {
  const auto start = [&](metastore_store& open) {
    const CallOptions given(options, METASTORE_TAKEOVER | kTakesTimeout | kTakesCancel);
    const AcquireOptions how = {.takeover = given.has(METASTORE_TAKEOVER),
                                .timeout = given.timeout(),
                                .wait = WaitLimit(wait_ms).value_or(Duration::max())};
    return open.locks.Acquire(Path(path), Value(value, value_size), how, nullptr, given.cancel());
  };
  return Call(store, then, start, AdoptLock(store));
}

metastore_result_t* metastore_contenders(metastore_store_t* store, const char* path,
                                         const metastore_receiver_t* then) {
  return Call(
      store, then, [&](metastore_store& open) { return ListContenders(open.store, Path(path)); },
      [](Outcome& outcome, std::vector<Contender> contenders) {
        std::vector<Outcome::Item> items;
        for (Contender& each : contenders) {
          items.push_back({std::move(each.name), std::move(each.owner)});
          if (each.holds) items.back().flags = METASTORE_ITEM_HOLDS;
        }
        outcome.SetItems(std::move(items));
      });
}

int metastore_lock_state(const metastore_lock_t* lock) {
  return Ordinal(lock ? lock->held().state() : LockState::kReleased);
}

int64_t metastore_lock_token(const metastore_lock_t* lock) {
  return lock ? lock->held().ValidToken().value_or(0) : 0;
}

metastore_result_t* metastore_lock_on_change(metastore_lock_t* lock,
                                             const metastore_receiver_t* listener) {
  return Listen(lock, listener, [](metastore_lock& open, const Listener& to) {
    return open.held().OnChange([to](const LockEvent& now) {
      auto event = std::make_unique<Outcome>();
      event->state = Ordinal(now.state);
      event->token = now.token;
      event->SetMessage(now.detail);
      to.Send(std::move(event));
    });
  });
}

metastore_result_t* metastore_lock_update(metastore_lock_t* lock, const void* value,
                                          size_t value_size, const metastore_receiver_t* then) {
  return Call(lock, then, [&](metastore_lock& open) {
    const auto* resource = std::get_if<ResourceLock>(&open.lock);
    if (resource == nullptr) Refuse("only a resource lock has a value to update");
    return resource->UpdateValue(Value(value, value_size));
  });
}

metastore_result_t* metastore_lock_release(metastore_lock_t* lock,
                                           const metastore_receiver_t* then) {
  return Call(lock, then, [](metastore_lock& open) { return open.held().Release(); });
}

void metastore_lock_close(metastore_lock_t* lock) { delete lock; }
