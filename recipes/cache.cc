#include <fmt/core.h>
#include <metastore/cache.h>
#include <metastore/stats.h>

#include <array>
#include <map>

#include "core/path.h"
#include "core/text.h"
#include "recipes/cache_table.h"
#include "recipes/common.h"
#include "recipes/rewriter.h"

namespace metastore::internal {

// Fills a CacheTable, and drops from it whatever may have changed. It belongs to the loop.
class Loader : public std::enable_shared_from_this<Loader> {
 public:
  using Kind = CacheCore::Kind;

  Loader(std::shared_ptr<StoreCore> core, std::string_view root, CacheOptions options,
         Decoder decoder)
      : table_(*core, options.max_bytes),
        core_(std::move(core)),
        rewriter_(std::make_shared<Rewriter>(core_)),
        root_(root),
        decoder_(decoder) {}

  // Any thread.
  StoreCore& core() const { return *core_; }
  const std::string& root() const { return root_; }
  CacheTable& table() { return table_; }

  Future<void> Start() {
    // A write's event can come after its reply, which is too late for its own writer.
    writes_ = core_->OnWrite([this](const std::string& path) { DropAround(path); });
    close_ = core_->OnClose([this] { DropAll(); });
    stats_ = core_->OnStats([this](StoreStats& stats) {
      stats.cache_hits += table_.hits();
      stats.cache_misses += misses_;
    });
    return core_->StartWatch(root_, [this](const Event& event) { OnEvent(event); }, watch_);
  }

  void Stop() {
    watch_.Cancel();
    writes_.Cancel();
    close_.Cancel();
    stats_.Cancel();
    DropAll();
  }

  Future<Erased> Load(Kind kind, const std::string& path, ReadOptions options) {
    if (options.fresh) Drop(kind, path);
    if (auto found = table_.Find(kind, path)) return Future<Erased>::Ready(*std::move(found));

    ++misses_;
    std::shared_ptr<Reading>& open = LoadsOf(kind)[path];
    if (open && open->joinable && !options.timeout) return open->waiters.Add();
    open = std::make_shared<Reading>();
    open->joinable = !options.timeout;
    Future<Erased> loaded = open->waiters.Add();
    Fill(kind, path, options, open);
    return loaded;
  }

  Future<Erased> Rewrite(std::string path, CacheCore::Update update) {
    const auto self = shared_from_this();
    Edit edit =
        [&](const std::optional<Record>& found) -> absl::StatusOr<std::optional<std::string>> {
      const absl::StatusOr<Erased> current = ValueOf(path, found);
      if (!current.ok()) return current.status();
      absl::StatusOr<std::string> next = update(current->get());
      if (!next.ok()) return next.status();
      return std::optional(*std::move(next));
    };
    const Result<std::optional<Record>> written =
        co_await rewriter_->Rewrite(path, std::move(edit), InDoubt::kGiveUp);
    METASTORE_CO_CHECK(written);
    absl::StatusOr<Erased> value = ValueOf(path, *written);
    if (!value.ok()) co_return Unsettled("the update was stored", value.status());
    co_return value;
  }

 private:
  struct Reading {
    WaitList<Erased> waiters;
    bool joinable = false;  // it has the ordinary timeout
  };
  // The reads in flight that nothing has overtaken. Only these may be joined or cached.
  using Loads = std::map<std::string, std::shared_ptr<Reading>, std::less<>>;

  struct Loaded {
    Erased value;
    std::size_t bytes = 0;
  };

  Background Fill(Kind kind, std::string path, ReadOptions options, std::shared_ptr<Reading> load) {
    const auto self = shared_from_this();
    const std::shared_ptr<const Tenure> tenure = core_->tenure();
    Future<Loaded> reading =
        kind == Kind::kRecord ? ReadRecord(path, options) : ReadListing(path, options);
    const Result<Loaded> loaded = co_await std::move(reading);

    Loads& loads = LoadsOf(kind);
    if (const auto open = loads.find(path); open != loads.end() && open->second == load) {
      loads.erase(open);
      if (loaded.ok() && tenure && tenure == core_->tenure()) {
        table_.Insert(kind, path, loaded->value, loaded->bytes, tenure);
      }
    }
    // An overtaken read is still an answer for those who asked before the change was known.
    load->waiters.Complete(loaded.ok() ? Result<Erased>(loaded->value) : loaded.status());
  }

  Future<Loaded> ReadRecord(std::string path, ReadOptions options) {
    const Result<std::optional<Record>> record = co_await core_->Get(path, options);
    METASTORE_CO_CHECK(record);
    absl::StatusOr<Erased> value = ValueOf(path, *record);
    METASTORE_CO_CHECK(value);
    co_return Loaded{*std::move(value), *record ? (*record)->value.size() : 0};
  }

  Future<Loaded> ReadListing(std::string path, ReadOptions options) {
    Result<std::vector<std::string>> names = co_await core_->Children(path, options);
    METASTORE_CO_CHECK(names);
    if (path == "/") std::erase(*names, NameOf(kPrivateRoot));
    std::size_t bytes = 0;
    for (const std::string& name : *names) bytes += sizeof(std::string) + name.size();
    co_return Loaded{std::make_shared<std::vector<std::string>>(*std::move(names)), bytes};
  }

  absl::StatusOr<Erased> ValueOf(std::string_view path, const std::optional<Record>& record) const {
    if (!record) return Erased();
    absl::StatusOr<Erased> value = Decode(decoder_, path, *record);
    if (!value.ok() && IsBlank(*record)) return Erased();
    return value;
  }

  void OnEvent(const Event& event) {
    switch (event.type) {
      case EventType::kCreated:
      case EventType::kDeleted:
        return DropAround(event.path);
      case EventType::kModified:
        return Drop(Kind::kRecord, event.path);
      case EventType::kChildrenChanged:
        return Drop(Kind::kListing, event.path);
      case EventType::kResync:
        return DropAll();
    }
  }

  // For a record that may have come or gone. Implied parents come and go with it, without events.
  void DropAround(std::string_view path) {
    if (!IsWithin(path, root_)) return;
    Drop(Kind::kRecord, path);
    Drop(Kind::kListing, path);
    while (path != root_) {
      path = ParentOf(path);
      Drop(Kind::kListing, path);
      if (!table_.HoldsValue(Kind::kRecord, path)) Drop(Kind::kRecord, path);
    }
  }

  void Drop(Kind kind, std::string_view path) {
    table_.Erase(kind, path);
    Loads& loads = LoadsOf(kind);
    if (const auto open = loads.find(path); open != loads.end()) loads.erase(open);
  }

  void DropAll() {
    table_.Clear();
    for (Loads& loads : loads_) loads.clear();
  }

  Loads& LoadsOf(Kind kind) { return loads_[static_cast<std::size_t>(kind)]; }

  CacheTable table_;
  const std::shared_ptr<StoreCore> core_;
  const std::shared_ptr<Rewriter> rewriter_;
  const std::string root_;
  const Decoder decoder_;
  std::array<Loads, 2> loads_;
  Subscription watch_;
  Subscription writes_;
  Subscription close_;
  Subscription stats_;
  std::uint64_t misses_ = 0;
};

void CacheCore::Open(const Store& store, std::string_view root, CacheOptions options,
                     Decoder decoder, Done<CacheCore> done) {
  if (absl::Status valid = CheckUserPath(root); !valid.ok()) return done(std::move(valid));
  auto loader = std::make_shared<Loader>(StoreAccess::CoreOf(store), root, options, decoder);
  const CacheCore core(store, RunningWhileHeld(store, loader));
  loader->core().RunInto(std::move(done), [core] { return After(core.loader_->Start(), core); });
}

const std::shared_ptr<Executor>& CacheCore::callbacks() const {
  return loader_->table().callbacks();
}

std::size_t CacheCore::bytes() const { return loader_->table().bytes(); }

absl::Status CacheCore::CheckPath(std::string_view path) const {
  if (absl::Status valid = CheckUserPath(path); !valid.ok()) return valid;
  if (IsWithin(path, loader_->root())) return absl::OkStatus();
  return MakeError(Error::kInvalidArgument,
                   fmt::format("{} is outside this cache, which covers {}; open one higher up",
                               Quote(path), loader_->root()));
}

std::optional<Erased> CacheCore::Find(Kind kind, std::string_view path) const {
  return loader_->table().Find(kind, path);
}

void CacheCore::Load(Kind kind, std::string_view path, ReadOptions options,
                     Done<Erased> done) const {
  if (absl::Status valid = CheckPath(path); !valid.ok()) return done(std::move(valid));
  loader_->core().RunInto(std::move(done),
                          [loader = loader_->shared_from_this(), kind, path = std::string(path),
                           options] { return loader->Load(kind, path, options); });
}

void CacheCore::Rewrite(std::string_view path, Update update, Done<Erased> done) const {
  if (absl::Status valid = CheckPath(path); !valid.ok()) return done(std::move(valid));
  loader_->core().RunInto(std::move(done),
                          [loader = loader_->shared_from_this(), path = std::string(path),
                           update = std::move(update)] { return loader->Rewrite(path, update); });
}

}  // namespace metastore::internal
