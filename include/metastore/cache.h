// Keeps decoded records and listings of one subtree in memory, and drops them when they change:
//
//   auto cache = Cache<Topic, ProtobufSerializer<Topic>>::Open(store, "/topics").Get();
//   auto topic = cache->Get("/topics/orders").Get();
//   if (topic.ok() && *topic) Use((*topic)->value);
#pragma once

#include <metastore/serializer.h>
#include <metastore/store.h>

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

namespace metastore {

struct CacheOptions {
  // Counts paths, stored bytes and 400 bytes for each entry. Past it, entries that have not been
  // used lately are dropped.
  std::size_t max_bytes = std::size_t{64} << 20;
};
static_assert(std::is_trivially_copyable_v<CacheOptions>);

namespace internal {

class Loader;

// Cache, for values of any type.
class CacheCore {
 public:
  enum class Kind { kRecord, kListing };
  using Update = std::function<absl::StatusOr<std::string>(const void* current)>;

  static void Open(const Store& store, std::string_view root, CacheOptions options, Decoder decoder,
                   Done<CacheCore> done);

  const Store& store() const { return store_; }
  // The store's callback executor, by a pointer that threads copy without contention.
  const std::shared_ptr<Executor>& callbacks() const;
  std::size_t bytes() const;
  absl::Status CheckPath(std::string_view path) const;

  std::optional<Erased> Find(Kind kind, std::string_view path) const;
  void Load(Kind kind, std::string_view path, ReadOptions options, Done<Erased> done) const;
  void Rewrite(std::string_view path, Update update, Done<Erased> done) const;

 private:
  CacheCore(Store store, std::shared_ptr<Loader> loader)
      : store_(std::move(store)), loader_(std::move(loader)) {}

  Store store_;
  std::shared_ptr<Loader> loader_;
};

}  // namespace internal

// Thread-safe. Copies are one cache, and keep the store open.
//
// It shows every completed write of its own store at once, whether made through the cache or not,
// and other clients' writes when their events arrive. A listener of Store::Watch that reads through
// it sees a value at least as new as its event. During a short outage it answers with what it has;
// once the session is lost it answers nothing until it can read again.
//
// Paths are absolute. Calls can fail as Store's do, and with:
//   kInvalidArgument: the path is outside the cache's root, or a value cannot be encoded.
//   kCorrupt:         the record cannot be decoded. That is never cached. A persistent record
//                     that is empty, as an implied parent may be, counts as absent instead.
template <typename T, typename Serializer = StringSerializer>
class Cache {
 public:
  // Null if there is no record.
  using Entry = std::shared_ptr<const Versioned<T>>;
  using Names = std::shared_ptr<const std::vector<std::string>>;

  // Starts to watch `root` and all below it, and loads nothing yet.
  static Future<Cache> Open(const Store& store, std::string_view root, CacheOptions options = {}) {
    Promise<Cache> promise(internal::CallbacksOf(store));
    Future<Cache> future = promise.future();
    auto wrap = [](Core core) { return Cache(std::move(core)); };
    Core::Open(store, root, options, internal::DecodeAs<T, Serializer>,
               internal::Into<Core>(std::move(promise), wrap));
    return future;
  }

  // The record. If it or its absence is cached, the future is ready at once. Concurrent misses
  // share one read, and a `fresh` read replaces what is cached.
  Future<Entry> Get(std::string_view path, ReadOptions options = {}) const {
    return Read<Versioned<T>>(Core::Kind::kRecord, path, options);
  }

  // What Get would give at once, or nullopt if it would ask the store.
  std::optional<Entry> GetIfCached(std::string_view path) const {
    auto found = core_.Find(Core::Kind::kRecord, path);
    if (!found) return std::nullopt;
    return internal::Unerase<Versioned<T>>(*std::move(found));
  }

  // The sorted names of the direct children, cached as by Get. Never null.
  Future<Names> Children(std::string_view path, ReadOptions options = {}) const {
    return Read<std::vector<std::string>>(Core::Kind::kListing, path, options);
  }

  // As on Store.
  Future<Written> Put(std::string_view path, const T& value, PutOptions options = {}) const {
    // A sequential put's path is whole only with its number.
    const absl::Status valid = core_.CheckPath(std::string(path) + (options.sequential ? "0" : ""));
    if (!valid.ok()) return Ready<Written>(valid);
    absl::StatusOr<std::string> bytes = Serializer::Encode(value);
    if (!bytes.ok()) return Ready<Written>(Annotate(bytes.status(), path));
    return core_.store().Put(path, *std::move(bytes), options);
  }

  Future<void> Delete(std::string_view path, DeleteOptions options = {}) const {
    if (absl::Status valid = core_.CheckPath(path); !valid.ok()) return Ready<void>(valid);
    return core_.store().Delete(path, options);
  }

  // Read-modify-write: stores what `update` makes of the present value, which is null if there is
  // no record, and gives the result. After a conflict it reads and calls `update` again. Updates of
  // one path apply in the order of the calls, each at most once. An error or exception from
  // `update` ends the call with nothing written.
  //
  // `update` runs on the store's own thread, so it must be quick and must not wait for the store.
  //   kTimeout:        other writers kept winning until the deadline.
  //   kOutcomeUnknown: a reply was lost, and the record does not show whose write changed it.
  Future<Entry> Update(std::string_view path,
                       std::function<absl::StatusOr<T>(const T* current)> update) const {
    auto erased = [update = std::move(update)](const void* found) -> absl::StatusOr<std::string> {
      const auto* current = static_cast<const Versioned<T>*>(found);
      absl::StatusOr<T> next = update(current == nullptr ? nullptr : &current->value);
      if (!next.ok()) return next.status();
      return Serializer::Encode(*next);
    };
    Promise<Entry> promise(core_.callbacks());
    Future<Entry> future = promise.future();
    core_.Rewrite(
        path, std::move(erased),
        internal::Into<internal::Erased>(std::move(promise), internal::Unerase<Versioned<T>>));
    return future;
  }

  // What the cache holds, as CacheOptions::max_bytes counts it.
  std::size_t bytes() const { return core_.bytes(); }

 private:
  using Core = internal::CacheCore;

  explicit Cache(Core core) : core_(std::move(core)) {}

  template <typename Value>
  Future<Value> Ready(Result<Value> result) const {
    Promise<Value> promise(core_.callbacks());
    Future<Value> future = promise.future();
    promise.Set(std::move(result));
    return future;
  }

  template <typename Value>
  Future<std::shared_ptr<const Value>> Read(Core::Kind kind, std::string_view path,
                                            ReadOptions options) const {
    using Pointer = std::shared_ptr<const Value>;
    if (auto found = options.fresh ? std::nullopt : core_.Find(kind, path)) {
      return Ready<Pointer>(internal::Unerase<Value>(*std::move(found)));
    }
    Promise<Pointer> promise(core_.callbacks());
    Future<Pointer> future = promise.future();
    core_.Load(kind, path, options,
               internal::Into<internal::Erased>(std::move(promise), internal::Unerase<Value>));
    return future;
  }

  Core core_;
};

}  // namespace metastore
