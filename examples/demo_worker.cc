// A worker of `./dev demo`. It holds a lock, and writes numbered records for as long as it does.
// Nothing here deals with a lost session or a migration: the library does.
//   demo_worker URL NAME
#include <metastore/metastore.h>
#include <metastore/resource_lock.h>

#include <iostream>
#include <mutex>
#include <string>
#include <thread>

using namespace std::chrono_literals;

// One line for the script that drives the demo.
template <typename... Words>
void Report(const Words&... words) {
  static std::mutex mutex;
  const std::lock_guard whole_line(mutex);
  ((std::cout << words << ' '), ...) << std::endl;
}

int Quit(const absl::Status& error) {
  std::cerr << "demo_worker: " << error.message() << '\n';
  return 1;
}

int main(int argc, char** argv) {
  if (argc != 3) return Quit(absl::InvalidArgumentError("usage: demo_worker URL NAME"));
  const std::string name = argv[2];
  metastore::Options options;
  options.name = name;
  options.session_timeout = 6s;
  const auto store = metastore::Connect(argv[1], options).Get();
  if (!store.ok()) return Quit(store.status());

  const metastore::LockManager locks(*store);
  const auto lock = locks.Acquire("/locks/" + name, name).Get();
  if (!lock.ok()) return Quit(lock.status());
  const auto changes = lock->OnChange(
      [](const metastore::LockEvent& event) { Report(Name(event.state), event.token); });

  for (int number = 0; lock->state() != metastore::LockState::kLost; ++number) {
    std::this_thread::sleep_for(10ms);
    if (!lock->ValidToken()) continue;
    const std::string value = std::to_string(number);
    const auto written = store->Put("/data/" + name + '/' += value, value).Get();
    Report(written.ok() ? "acknowledged" : "failed", number);
  }
  return 1;
}
