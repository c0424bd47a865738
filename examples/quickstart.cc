// Opens a store, watches it, writes a record and holds a lock.
//   quickstart [URL]     such as zk://localhost:2181/demo or oxia://localhost:6648
#include <metastore/metastore.h>

#include <cstdlib>
#include <iostream>

// Waits for a call, and ends the program if it failed.
template <typename T>
T Must(metastore::Future<T> call) {
  auto result = call.Get();
  if (result.ok()) return *std::move(result);
  std::cerr << result.status().message() << '\n';
  std::exit(1);
}

int main(int argc, char** argv) {
  metastore::Store store = Must(metastore::Connect(argc > 1 ? argv[1] : "memory:"));

  auto watch = Must(store.Watch("/app", [](const metastore::Event& event) {
    std::clog << metastore::Name(event.type) << ' ' << event.path << '\n';
  }));

  Must(store.Put("/app/greeting", "hello"));
  std::cout << Must(store.Get("/app/greeting"))->value << '\n';

  // The lock outlives a lost session and a move to another store. Its scope releases it.
  metastore::LockManager locks(store);
  metastore::ResourceLock lock = Must(locks.Acquire("/app/owner", "node-1"));
  if (auto token = lock.ValidToken()) std::cout << "locked, fencing token " << *token << '\n';
}
