// A C result, with the memory that its pointers lead to.
#pragma once

#include <metastore/c.h>
#include <metastore/error.h>
#include <metastore/record.h>

#include <atomic>
#include <memory>
#include <string>
#include <utility>
#include <vector>

namespace metastore::capi {

// The events of one subscription that wait in a queue. Thread-safe.
struct Backlog {
  std::atomic<std::size_t> size = 0;
  // Once this is false, the queue drops them.
  std::atomic<bool> wanted = true;
};

class Outcome : public metastore_result_t {
 public:
  struct Item {
    std::string name;
    std::string value = "";
    metastore_stat_t stat = {};
    std::uint32_t flags = 0;
  };

  Outcome();
  Outcome(const Outcome&) = delete;
  Outcome& operator=(const Outcome&) = delete;

  void SetError(const absl::Status& status);
  void SetMessage(std::string text) { message = (message_ = std::move(text)).c_str(); }
  void SetPath(std::string text) { path = (path_ = std::move(text)).c_str(); }
  void SetValue(std::string bytes);
  void SetItems(std::vector<Item> list);

  // For an outcome that no one will get. It does not block on a store's loop.
  void CloseHandles();

  // Set for an event that goes to a queue.
  std::shared_ptr<Backlog> backlog;

 private:
  std::string message_;
  std::string path_;
  std::string value_;
  std::vector<Item> list_;
  std::vector<metastore_item_t> items_;
};

using OutcomePtr = std::unique_ptr<Outcome>;

OutcomePtr Failure(const absl::Status& status);

metastore_stat_t ToC(const Stat& stat);

// The C constants for states and events count from 1, in the order of their C++ enums.
template <typename Enum>
constexpr std::int32_t Ordinal(Enum value) {
  return static_cast<std::int32_t>(value) + 1;
}

}  // namespace metastore::capi
