// A coroutine of Asio that writes a record, hears of the change, and holds a mutex. All of this
// program's code runs on the thread that calls `run`.
//   asio [URL]
#include <metastore/asio.h>
#include <metastore/metastore.h>

#include <asio/co_spawn.hpp>
#include <asio/io_context.hpp>
#include <exception>
#include <iostream>
#include <stdexcept>

using metastore::Await;

template <typename T>
T Must(absl::StatusOr<T> result) {
  if (!result.ok()) throw std::runtime_error(metastore::MessageOf(result.status()));
  return *std::move(result);
}

// g++ 12 needs each co_await in a simple statement of its own. See future.h.
asio::awaitable<void> Greet(std::string url) {
  const asio::any_io_executor executor = co_await asio::this_coro::executor;
  metastore::Options options;
  options.callbacks = metastore::NewAsioExecutor(executor);
  const metastore::Store store = Must(co_await Await(metastore::Connect(url, options)));

  metastore::Promise<std::string> changed;
  metastore::Future<std::string> change = changed.future();
  auto listener = [&](const metastore::Event& event) { changed.Set(event.path); };
  const metastore::Subscription watch = Must(co_await Await(store.Watch("/greeting", listener)));

  Must(co_await Await(store.Put("/greeting", "hello")));
  const std::string path = Must(co_await Await(std::move(change)));
  const auto record = Must(co_await Await(store.Get(path)));
  std::cout << record.value().value << '\n';

  // With this form, a cancellation of the coroutine also takes it out of the mutex's queue.
  const metastore::Mutex mutex(store, "/mutex");
  auto lock = [&](std::stop_token stop) { return mutex.Lock({}, std::move(stop)); };
  const metastore::LockHandle held = Must(co_await Await(lock));
  if (auto token = held.ValidToken()) std::cout << "locked, fencing token " << *token << '\n';

  // The destructors would do the same, but block the thread meanwhile.
  (co_await Await(held.Release())).IgnoreError();
  (co_await Await(store.Close())).IgnoreError();
}

int main(int argc, char** argv) try {
  asio::io_context io;
  asio::co_spawn(io, Greet(argc > 1 ? argv[1] : "memory:"), [](const std::exception_ptr& error) {
    if (error) std::rethrow_exception(error);
  });
  io.run();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
