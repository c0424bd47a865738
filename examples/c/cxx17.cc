// The C API from C++17: handles in smart pointers, errors as exceptions, and a std::future.
//   c++ -std=c++17 cxx17.cc $(pkg-config --cflags --libs metastore-c) && ./a.out [URL]
#include <metastore/c.h>

#include <future>
#include <iostream>
#include <memory>
#include <stdexcept>
#include <string>

template <auto Close>
struct Closer {
  template <typename Handle>
  void operator()(Handle* handle) const {
    Close(handle);
  }
};
using Result = std::unique_ptr<metastore_result_t, Closer<metastore_result_free>>;
using Store = std::unique_ptr<metastore_store_t, Closer<metastore_close>>;
using Candidate = std::unique_ptr<metastore_candidate_t, Closer<metastore_candidate_close>>;

Result Must(metastore_result_t* returned) {
  Result result(returned);
  if (result->error != METASTORE_OK) throw std::runtime_error(result->message);
  return result;
}

// A receiver is called exactly once, so it can own its context.
std::future<std::string> GetLater(const Store& store, const char* path) {
  using Promise = std::promise<std::string>;
  const auto fulfil = [](void* context, const metastore_result_t* got) {
    const std::unique_ptr<Promise> promise(static_cast<Promise*>(context));
    if (got->error == METASTORE_OK) return promise->set_value({got->value, got->value_size});
    promise->set_exception(std::make_exception_ptr(std::runtime_error(got->message)));
  };
  auto promise = std::make_unique<Promise>();
  std::future<std::string> future = promise->get_future();
  const metastore_receiver_t then = {fulfil, promise.release(), nullptr};
  metastore_get(store.get(), path, nullptr, &then);
  return future;
}

int main(int argc, char** argv) try {
  const Store store(Must(metastore_open(argc > 1 ? argv[1] : "memory:", nullptr))->store);

  const std::string greeting = "hello";
  Must(metastore_put(store.get(), "/app/greeting", greeting.data(), greeting.size(), nullptr,
                     nullptr));
  std::cout << GetLater(store, "/app/greeting").get() << '\n';

  const Candidate candidate(
      Must(metastore_stand(store.get(), "/app/leader", "node-1", 6, nullptr))->candidate);
  const Result elected =
      Must(metastore_candidate_elected(candidate.get(), 10000, nullptr, nullptr));
  std::cout << "leading, fencing token " << elected->token << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
