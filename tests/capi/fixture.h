// What the tests of the C API share.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <metastore/c.h>

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace capi_test {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

inline constexpr int64_t kPatienceMs = 30'000;

// A result that outlives its callback or take.
struct Copy : metastore_result_t {
  explicit Copy(const metastore_result_t& result)
      : metastore_result_t(result),
        message(result.message),
        path(result.path),
        value(result.value, result.value_size) {
    for (size_t i = 0; i < result.count; ++i) {
      const metastore_item_t& item = result.items[i];
      names.emplace_back(item.name, item.name_size);
      values.emplace_back(item.value, item.value_size);
      flags.push_back(item.flags);
    }
  }

  std::string message, path, value;
  std::vector<std::string> names, values;
  std::vector<uint32_t> flags;
};

inline Copy Got(metastore_result_t* result) {
  Copy copy(*result);
  EXPECT_EQ(metastore_result_free(result), copy.error);
  return copy;
}

inline Copy Must(Copy result) {
  if (result.error != METASTORE_OK) throw std::runtime_error(result.message);
  return result;
}
inline Copy Must(metastore_result_t* result) { return Must(Got(result)); }

inline metastore_call_options_t With(uint64_t flags = 0) {
  metastore_call_options_t options = {};
  options.size = sizeof options;
  options.flags = flags;
  return options;
}

inline metastore_options_t StoreOptions() {
  metastore_options_t options = {};
  options.size = sizeof options;
  return options;
}

// A receiver whose callback is `function`.
class Callback {
 public:
  explicit Callback(std::function<void(const metastore_result_t&)> function)
      : function_(std::move(function)) {}
  operator const metastore_receiver_t*() const { return &receiver_; }

 private:
  static void Run(void* self, const metastore_result_t* result) {
    static_cast<Callback*>(self)->function_(*result);
  }

  std::function<void(const metastore_result_t&)> function_;
  metastore_receiver_t receiver_ = {Run, this, nullptr};
};

enum class Way { kBlocking, kCallback, kQueue };

// Collects what a callback or a queue is given.
class Inbox {
 public:
  explicit Inbox(Way way = Way::kCallback)
      : receiver_{Add, this, way == Way::kQueue ? metastore_queue_new() : nullptr} {}
  ~Inbox() { metastore_queue_close(receiver_.queue); }

  operator const metastore_receiver_t*() const { return &receiver_; }
  const metastore_receiver_t* receiver() const { return &receiver_; }
  metastore_queue_t* queue() const { return receiver_.queue; }

  Copy Next() {
    metastore_result_t taken;
    if (queue() && metastore_queue_take(queue(), &taken, sizeof taken, 1, kPatienceMs) == 1) {
      Add(taken.context, &taken);
    }
    std::unique_lock lock(mutex_);
    const std::chrono::milliseconds patience(queue() ? 0 : kPatienceMs);
    if (!arrived_.wait_for(lock, patience, [&] { return !results_.empty(); })) {
      throw std::runtime_error("nothing came");
    }
    Copy next = results_.front();
    results_.pop_front();
    return next;
  }

  bool Empty() {
    metastore_result_t taken;
    const std::lock_guard lock(mutex_);
    return results_.empty() && metastore_queue_take(queue(), &taken, sizeof taken, 1, 0) == 0;
  }

  static void Add(void* context, const metastore_result_t* result) {
    Inbox& self = *static_cast<Inbox*>(context);
    const std::lock_guard lock(self.mutex_);
    self.results_.emplace_back(*result);
    self.arrived_.notify_all();
  }

 private:
  const metastore_receiver_t receiver_;
  std::mutex mutex_;
  std::condition_variable arrived_;
  std::deque<Copy> results_;
};

// Two clients of one store.
class CApi : public ::testing::Test {
 protected:
  ~CApi() override {
    metastore_close(store);
    metastore_close(other);
  }

  static std::string NewUrl() {
    static int stores = 0;
    return "memory:capi" + std::to_string(++stores);
  }
  metastore_store_t* Open(const metastore_options_t* options = nullptr) const {
    return Must(metastore_open(url.c_str(), options)).store;
  }
  static metastore_lock_t* Lock(metastore_store_t* on, int64_t wait_ms = kPatienceMs) {
    return Must(metastore_lock_exclusive(on, "/m", wait_ms, nullptr, nullptr)).lock;
  }
  static Copy Put(metastore_store_t* on, const std::string& path) {
    return Must(metastore_put(on, path.c_str(), "v", 1, nullptr, nullptr));
  }

  const std::string url = NewUrl();
  metastore_store_t* store = Open();
  metastore_store_t* other = Open();
};

// Runs each test with blocking calls, with callbacks and with a queue.
class EachWay : public CApi, public ::testing::WithParamInterface<Way> {
 protected:
  template <typename Function, typename... Arguments>
  Copy Do(Function function, Arguments... arguments) {
    if (GetParam() == Way::kBlocking) return Got(function(arguments..., nullptr));
    EXPECT_EQ(function(arguments..., results_), nullptr);
    return results_.Next();
  }

  Inbox events{GetParam()};

 private:
  Inbox results_{GetParam()};
};

inline std::string NameOfWay(const ::testing::TestParamInfo<Way>& info) {
  return info.param == Way::kBlocking ? "Blocking"
         : info.param == Way::kQueue  ? "Queue"
                                      : "Callback";
}
inline const auto kAllWays = ::testing::Values(Way::kBlocking, Way::kCallback, Way::kQueue);

}  // namespace capi_test
