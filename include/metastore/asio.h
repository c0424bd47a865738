// For programs that run on Asio. docs/asio.md has more, and examples/asio.cc a whole program.
//
//   Options options;
//   options.callbacks = NewAsioExecutor(io);            // listeners run on the io_context
//   auto record = co_await Await(store.Get("/a"));      // in an asio::awaitable
//
// This header uses Boost.Asio if that has been included before it, or if METASTORE_BOOST_ASIO is
// defined. Otherwise it uses standalone Asio. The library itself links neither.
#pragma once

#include <metastore/error.h>
#include <metastore/executor.h>
#include <metastore/future.h>

#include <concepts>
#include <map>
#include <memory>
#include <mutex>
#include <stop_token>
#include <type_traits>
#include <utility>

#if defined(METASTORE_BOOST_ASIO) || defined(BOOST_ASIO_DECL)
#include <boost/asio/associated_executor.hpp>
#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/strand.hpp>
#include <boost/asio/use_awaitable.hpp>
#if __has_include(<boost/asio/associated_cancellation_slot.hpp>)
#include <boost/asio/associated_cancellation_slot.hpp>
#define METASTORE_ASIO_CANCELS 1
#endif
#define METASTORE_ASIO ::boost::asio
#define METASTORE_ASIO_NAMESPACE on_boost_asio
#else
#include <asio/associated_executor.hpp>
#include <asio/executor_work_guard.hpp>
#include <asio/post.hpp>
#include <asio/strand.hpp>
#include <asio/use_awaitable.hpp>
#if __has_include(<asio/associated_cancellation_slot.hpp>)
#include <asio/associated_cancellation_slot.hpp>
#define METASTORE_ASIO_CANCELS 1
#endif
#define METASTORE_ASIO ::asio
#define METASTORE_ASIO_NAMESPACE on_asio
#endif

// The inline namespace lets one program use both kinds of Asio, in different files.
namespace metastore {
inline namespace METASTORE_ASIO_NAMESPACE {
namespace asio_internal {

namespace net = METASTORE_ASIO;

// No executor or handler of Asio may be used, or even destroyed, after its context. A store's
// threads can outlive a context, so whatever they need of it is kept here, and goes when it does.
class Shelf final : public net::execution_context::service {
 public:
  using key_type = Shelf;
  static inline net::execution_context::id id;

  struct Contents {
    // Recursive, since a post to a context that is shutting down destroys its task at once.
    std::recursive_mutex mutex;
    bool closed = false;
    std::map<const void*, std::shared_ptr<void>> items;
  };

  explicit Shelf(net::execution_context& context) : service(context) {}

  const std::shared_ptr<Contents> contents = std::make_shared<Contents>();

 private:
  void shutdown() override {
    // Declared first, so that the items are destroyed after the mutex is released.
    std::map<const void*, std::shared_ptr<void>> items;
    const std::lock_guard lock(contents->mutex);
    contents->closed = true;
    items.swap(contents->items);
  }
};

template <typename AsioExecutor>
net::execution_context& ContextOf(const AsioExecutor& executor) {
  if constexpr (requires { executor.context(); }) {
    return executor.context();
  } else {
    return net::query(executor, net::execution::context);
  }
}

// One item on a context's shelf. Thread-safe.
template <typename Item>
class Shelved {
 public:
  Shelved(net::execution_context& context, Item item)
      : shelf_(net::use_service<Shelf>(context).contents) {
    const std::lock_guard lock(shelf_->mutex);
    if (!shelf_->closed) shelf_->items.emplace(this, std::make_shared<Item>(std::move(item)));
  }
  Shelved(const Shelved&) = delete;
  Shelved& operator=(const Shelved&) = delete;
  ~Shelved() {
    // Held until the item is destroyed, which must be before the context is.
    const std::lock_guard lock(shelf_->mutex);
    Take();
  }

  // Calls `use` with the item, unless it is gone. The context is not destroyed meanwhile.
  template <typename Use>
  void With(Use use) {
    const std::lock_guard lock(shelf_->mutex);
    const auto found = shelf_->items.find(this);
    if (found != shelf_->items.end()) use(*static_cast<Item*>(found->second.get()));
  }

  // Null if the item is gone. Only for a task that the context is running.
  std::shared_ptr<Item> Take() {
    const std::lock_guard lock(shelf_->mutex);
    auto node = shelf_->items.extract(this);
    return node ? std::static_pointer_cast<Item>(std::move(node.mapped())) : nullptr;
  }

 private:
  const std::shared_ptr<Shelf::Contents> shelf_;
};

template <typename AsioExecutor>
class StrandExecutor final : public Executor {
 public:
  explicit StrandExecutor(const AsioExecutor& executor)
      : strand_(ContextOf(executor), Strand(executor)) {}

  void Post(Task task) override {
    strand_.With([&](const Strand& strand) {
      net::post(strand, [self = shared_from_this(), task = std::move(task)]() mutable {
        const Scope scope(self.get());
        std::exchange(task, nullptr)();
      });
    });
  }

 private:
  // A plain executor could run two tasks at once, on two threads.
  using Strand = net::strand<AsioExecutor>;
  Shelved<Strand> strand_;
};

// One handler that waits for one future. It is the executor of that future's callback, so the
// result goes straight to the handler's own executor, whatever the store's callbacks are doing.
template <typename T, typename Handler>
class Wait final : public Executor {
 public:
  using HandlerExecutor = net::associated_executor_t<Handler>;

  Wait(const HandlerExecutor& executor, Handler handler)
      : waiter_(ContextOf(executor), Waiter{Work(executor), std::move(handler)}) {}

  static void Start(Handler handler, Future<T> future, [[maybe_unused]] std::stop_source stop) {
    const HandlerExecutor executor = net::get_associated_executor(handler);
#ifdef METASTORE_ASIO_CANCELS
    auto slot = net::get_associated_cancellation_slot(handler);
#endif
    const auto wait = std::make_shared<Wait>(executor, std::move(handler));
#ifdef METASTORE_ASIO_CANCELS
    if (slot.is_connected()) {
      slot.assign([weak = std::weak_ptr(wait), stop](net::cancellation_type type) mutable {
        if (type == net::cancellation_type::none) return;
        if (stop.stop_possible()) {
          stop.request_stop();
        } else if (!!(type & net::cancellation_type::terminal)) {
          // The other types promise that the call has had no effect, or a known one.
          if (const auto self = weak.lock()) self->Abandon(self);
        }
      });
    }
#endif
    const Scope scope(wait.get());
    future.OnReady([wait](Result<T> result) { wait->Finish(std::move(result)); });
  }

  // Only the first task runs: the one with the result, or the one that abandons it.
  void Post(Task task) override {
    waiter_.With([&](Waiter& waiter) {
      if (std::exchange(waiter.posted, true)) return;
      net::post(waiter.work.get_executor(), [task = std::move(task)]() mutable { task(); });
    });
  }

 private:
  using Work = net::executor_work_guard<HandlerExecutor>;
  struct Waiter {
    Work work;
    Handler handler;
    bool posted = false;
  };

  void Abandon(std::shared_ptr<Wait> self) {
    Post([self = std::move(self)] {
      self->Finish(MakeError(Error::kOutcomeUnknown,
                             "the wait was cancelled, but the call goes on and may take effect"));
    });
  }

  void Finish(Result<T> result) {
    const std::shared_ptr<Waiter> waiter = waiter_.Take();
    if (!waiter) return;
#ifdef METASTORE_ASIO_CANCELS
    net::get_associated_cancellation_slot(waiter->handler).clear();
#endif
    std::move(waiter->handler)(std::move(result));
  }

  Shelved<Waiter> waiter_;
};

struct Initiation {
  template <typename Handler, typename T>
  void operator()(Handler&& handler, Future<T> future, std::stop_source stop) const {
    Wait<T, std::decay_t<Handler>>::Start(std::forward<Handler>(handler), std::move(future),
                                          std::move(stop));
  }
};

template <typename T, typename Token>
auto Initiate(Future<T> future, std::stop_source stop, Token&& token) {
  return net::async_initiate<Token, void(Result<T>)>(Initiation(), token, std::move(future),
                                                     std::move(stop));
}

#if defined(ASIO_HAS_CO_AWAIT) || defined(BOOST_ASIO_HAS_CO_AWAIT)
using DefaultToken = net::use_awaitable_t<>;
#else
// Asio has not enabled its coroutines for this compiler, so each call must name a token.
struct DefaultToken;
#endif

}  // namespace asio_internal

// An Executor for Options::callbacks. It runs tasks one at a time on `where`, which is an executor,
// a strand or a context such as an io_context. It does not keep `run` from returning, and drops its
// tasks once the context is destroyed.
template <typename Where>
std::shared_ptr<Executor> NewAsioExecutor(Where&& where) {
  using Plain = std::remove_cvref_t<Where>;
  if constexpr (std::derived_from<Plain, METASTORE_ASIO::execution_context>) {
    return NewAsioExecutor(where.get_executor());
  } else {
    return std::make_shared<asio_internal::StrandExecutor<Plain>>(where);
  }
}

// Waits for `future` as an operation of Asio, with the signature void(Result<T>). `token` is any
// completion token, and by default use_awaitable. The handler runs on its own executor, never
// inside this call, and `run` does not return before it has. If the context is destroyed first, so
// is the handler.
//
// A terminal cancellation, such as that of `||`, ends the wait at once with kOutcomeUnknown. The
// call itself goes on, and its result is dropped.
template <typename T, typename Token = asio_internal::DefaultToken>
auto Await(Future<T> future, Token&& token = {}) {
  return asio_internal::Initiate(std::move(future), std::stop_source(std::nostopstate),
                                 std::forward<Token>(token));
}

// Likewise, for a call that takes a std::stop_token. `call` is given one at once, and returns the
// future. Any cancellation requests the stop, and the handler gets the call's own result:
//
//   auto lock = [&](std::stop_token stop) { return mutex.Lock({}, stop); };
//   auto held = co_await Await(lock);
template <std::invocable<std::stop_token> Call, typename Token = asio_internal::DefaultToken>
auto Await(Call&& call, Token&& token = {}) {
  std::stop_source stop;
  auto future = std::forward<Call>(call)(stop.get_token());
  return asio_internal::Initiate(std::move(future), std::move(stop), std::forward<Token>(token));
}

}  // namespace METASTORE_ASIO_NAMESPACE
}  // namespace metastore

#undef METASTORE_ASIO
#undef METASTORE_ASIO_CANCELS
#undef METASTORE_ASIO_NAMESPACE
