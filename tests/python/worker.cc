// The C++ half of move_test.py. worker.py is the other, and describes what both print.
//   worker URL NAME
#include <metastore/metastore.h>

#include <cstdlib>
#include <iostream>
#include <thread>

using namespace std::chrono_literals;

namespace {

template <typename T>
T Must(metastore::Future<T> future) {
  auto result = future.Get();
  if (result.ok()) return *std::move(result);
  std::cerr << result.status() << '\n';
  std::_Exit(1);
}

// CLOCK_MONOTONIC, as in Python.
std::int64_t Now() { return std::chrono::steady_clock::now().time_since_epoch() / 1ns; }

void Count(const metastore::Store& store) {
  const metastore::LockHandle held = Must(metastore::Mutex(store, "/mutex").Lock());
  const std::int64_t start = Now();
  const metastore::Token token = held.ValidToken().value_or(0);
  const int count = std::stoi(Must(store.Get("/count", {.fresh = true})).value().value) + 1;
  std::this_thread::sleep_for(5ms);
  Must(held.Put("/count", std::to_string(count)));
  std::cout << "held " << token << ' ' << start << ' ' << Now() << ' ' << count << std::endl;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  const std::string name = argv[2];
  const metastore::Store store = Must(metastore::Connect(argv[1]));
  const auto config = Must(metastore::DynamicConfig::Open(store, "/config"));
  std::optional<metastore::Candidate> candidate;
  for (const auto end = std::chrono::steady_clock::now() + 5min;
       std::chrono::steady_clock::now() < end;) {
    Count(store);
    if (config.Get("resting") == name) {
      candidate.reset();
    } else if (!candidate) {
      candidate = Must(metastore::Election(store, "/leader").Stand(name));
    }
    const std::int64_t start = Now();
    const metastore::Token token = candidate ? candidate->ValidToken().value_or(0) : 0;
    std::cout << (token != 0  ? "leads "
                  : candidate ? "follows "
                              : "rests ")
              << token << ' ' << start << ' ' << Now() << " 0" << std::endl;
  }
}
