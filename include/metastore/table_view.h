// A live map of every record in a subtree:
//
//   auto routes = TableView<std::string>::Open(store, "/routes").Get();
//   if (auto route = routes->Get("/routes/orders")) Use(route->value);
#pragma once

#include <metastore/serializer.h>
#include <metastore/store.h>

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace metastore {

namespace internal {

class View;

// TableView, for values of any type.
class TableCore {
 public:
  using Listener = std::function<void(const std::string& path, Erased value)>;

  static void Open(const Store& store, std::string_view root, Decoder decoder,
                   Done<TableCore> done);

  Erased Get(std::string_view path) const;
  std::vector<std::pair<std::string, Erased>> Entries() const;
  std::map<std::string, absl::Status> Problems() const;
  Future<void> Refresh() const;
  Subscription OnChange(Listener listener) const;

 private:
  explicit TableCore(std::shared_ptr<View> view) : view_(std::move(view)) {}

  std::shared_ptr<View> view_;
};

}  // namespace internal

// Holds all the records below a root, at any depth, by their absolute paths. Thread-safe. Copies
// are one view, and keep the store open.
//
// It trails the store by the time that an event takes, its own store's writes included, and no
// entry ever goes back to an older value. It is no snapshot: changes to different records may show
// in any order. During an outage it answers with what it has; afterwards it reads everything again
// and reports the differences.
//
// Records that are persistent and empty are left out, since implied parents look like them.
template <typename T, typename Serializer = StringSerializer>
class TableView {
 public:
  using Entry = std::shared_ptr<const Versioned<T>>;

  // Completes once the view is filled. It can fail as Store's reads do.
  static Future<TableView> Open(const Store& store, std::string_view root) {
    Promise<TableView> promise(internal::CallbacksOf(store));
    Future<TableView> future = promise.future();
    auto wrap = [](Core core) { return TableView(std::move(core)); };
    Core::Open(store, root, internal::DecodeAs<T, Serializer>,
               internal::Into<Core>(std::move(promise), wrap));
    return future;
  }

  // Null if there is no such entry.
  Entry Get(std::string_view path) const { return Typed(core_.Get(path)); }

  std::map<std::string, Entry> Entries() const {
    std::map<std::string, Entry> entries;
    for (auto& [path, value] : core_.Entries()) {
      entries.emplace_hint(entries.end(), std::move(path), Typed(std::move(value)));
    }
    return entries;
  }

  // The records that cannot be decoded, each with its kCorrupt. Until a repair, such a record's
  // entry keeps its last good value, or is missing if it never had one.
  std::map<std::string, absl::Status> Problems() const { return core_.Problems(); }

  // Reads the whole subtree again, and so catches up with every write that any client had
  // completed before the call.
  Future<void> Refresh() const { return core_.Refresh(); }

  // Calls `listener` on the callback executor: for each present entry, and then for each whose
  // value changes, with null if it is gone. Quick changes to one entry may be reported as one.
  Subscription OnChange(
      std::function<void(const std::string& path, const Entry& now)> listener) const {
    return core_.OnChange(
        [listener = std::move(listener)](const std::string& path, internal::Erased value) {
          listener(path, Typed(std::move(value)));
        });
  }

 private:
  using Core = internal::TableCore;

  explicit TableView(Core core) : core_(std::move(core)) {}

  static Entry Typed(internal::Erased value) {
    return internal::Unerase<Versioned<T>>(std::move(value));
  }

  Core core_;
};

}  // namespace metastore
