// oxia://, in the layout of Apache Pulsar: the key is the path, and parents are empty records.
#include <fmt/core.h>
#include <metastore/backend.h>

#include <algorithm>
#include <chrono>
#include <memory>
#include <utility>

#include "backends/oxia/containment.h"
#include "backends/oxia/fences.h"
#include "backends/oxia/keyspace.h"
#include "backends/oxia/locator.h"
#include "backends/oxia/notifications.h"
#include "backends/oxia/router.h"
#include "backends/oxia/scanner.h"
#include "backends/oxia/session.h"
#include "backends/oxia/shut_out.h"
#include "backends/oxia/tree.h"
#include "backends/oxia/writer.h"
#include "backends/schemes.h"
#include "core/path.h"
#include "core/text.h"

namespace metastore::internal {
namespace oxia {
namespace {

// Oxia has no call to raise a shard's version counter, so we spend one put on each number.
constexpr std::int64_t kMaxVersionsToSkip = 100'000'000;
constexpr std::int64_t kVersionsPerRequest = 5'000;

// A session that is opened while a shard is being split may be missing in its halves, which then
// drop the writes that the parent accepted under it. Oxia gives a split up after five minutes. So
// once a session is older than that, every split that is under way began after it was opened.
constexpr Duration kLongestSplit = std::chrono::minutes(6);

absl::Status CheckCredentials(const Credentials& credentials) {
  if (credentials.username.empty() && credentials.password.empty() && credentials.acl.empty()) {
    return absl::OkStatus();
  }
  return MakeError(Error::kInvalidArgument,
                   "Oxia takes no username, password or acl; use a token or a client certificate");
}

absl::Status CheckRecord(const RecordSize& record) {
  // Oxia takes messages of 256 MiB and `metastore serve` of 64 MiB, and neither says which it is.
  constexpr std::size_t kLargestValue = 60 << 20;
  if (!IsUtf8(record.path)) return MakeError(Error::kUnsupported, "Oxia's keys must be UTF-8");
  if (record.path.starts_with("__oxia/") || IsBookkeeping(record.path)) {
    return MakeError(Error::kUnsupported, "that key is reserved on Oxia");
  }
  if (record.value_bytes <= kLargestValue) return absl::OkStatus();
  return MakeError(Error::kUnsupported,
                   fmt::format("its value has {} bytes, and the limit on Oxia is {}",
                               FormatCount(record.value_bytes), FormatCount(kLargestValue)));
}

class OxiaBackend : public Backend, public std::enable_shared_from_this<OxiaBackend> {
 public:
  explicit OxiaBackend(BackendContext context)
      : router_(std::make_shared<Router>(std::move(context))),
        keys_(*router_),
        locator_(keys_),
        session_(keys_),
        fences_(keys_, session_),
        containment_(keys_, fences_),
        tree_(locator_),
        notifications_(keys_, std::bind_front(&Writer::OnChange, &writer_)),
        writer_(locator_, tree_, notifications_, session_, fences_) {}

  Future<SessionInfo> Connect() override {
    absl::Status status = CheckCredentials(router_->context().credentials);
    if (status.ok()) status = co_await router_->Connect();
    METASTORE_CO_CHECK(status);
    std::vector<Future<void>> steps;
    steps.push_back(keys_.CheckKeyOrder());
    steps.push_back(session_.Open());
    status = co_await AllOf(std::move(steps));
    METASTORE_CO_CHECK(status);
    if (keys_.fences()) {
      const bool may_split = !router_->context().url.parameters.contains("splits");
      keys_.FenceBySessionFrom(router_->loop().Now() + (may_split ? kLongestSplit : Duration()));
    }

    SessionInfo info;
    info.id = session_.id();
    info.timeout = session_.timeout();
    info.traits.scope = Scope::kIdentity;
    info.traits.guarded_writes = false;
    info.traits.fences = keys_.fences();
    info.traits.atomic_sequences = false;
    info.traits.imports_versions = !router_->legacy();
    info.traits.places_records = true;
    info.traits.pings = true;
    info.traits.max_sequence = kEndOfSequence;
    co_return info;
  }

  Future<void> Heartbeat() override { return KeepAlive(/*ping=*/false); }
  Future<void> Ping() override { return KeepAlive(/*ping=*/true); }

  Future<std::vector<Result<std::optional<Record>>>> Get(std::vector<std::string> paths,
                                                         bool fresh) override {
    auto found = co_await locator_.Find(std::move(paths), {.fresh = fresh});
    std::vector<Result<std::optional<Record>>> records;
    records.reserve(found->size());
    for (Found& item : *found) {
      if (!item.ok()) {
        records.emplace_back(item.status());
      } else {
        records.emplace_back(*item ? std::optional(TakeRecord(**item)) : std::nullopt);
      }
    }
    co_return std::move(records);
  }

  Future<std::vector<std::string>> Children(std::string path, bool fresh) override {
    const auto keys = co_await keys_.List(LevelBelow(path, 1), fresh);
    METASTORE_CO_CHECK(keys);
    std::vector<std::string> names;
    for (const std::string& key : *keys) {
      if (key != path && ValidatePath(key).ok() && ParentOf(key) == path)
        names.emplace_back(NameOf(key));
    }
    // Several shards may have one key.
    std::ranges::sort(names);
    names.erase(std::unique(names.begin(), names.end()), names.end());
    co_return std::move(names);
  }

  Future<std::vector<Result<Written>>> Apply(std::vector<Write> writes) override {
    return writer_.Apply(std::move(writes));
  }

  Future<void> Scan(std::string path, ScanOptions options, PageHandler handler) override {
    Scanner scanner(locator_, session_, std::move(path), options, std::move(handler));
    co_return co_await scanner.Run();
  }

  Future<void> Watch(std::string path) override { return notifications_.Watch(std::move(path)); }
  void Unwatch(std::string path) override { notifications_.Unwatch(path); }
  Future<void> FlushWatches() override { return notifications_.Flush(); }

  Future<std::int64_t> NextSequence(std::string parent) override {
    return tree_.NextSequence(std::move(parent));
  }

  Future<void> AdvanceSequence(std::string parent, std::int64_t next) override {
    return tree_.AdvanceSequence(std::move(parent), next);
  }

  Future<void> RaiseVersions(std::int64_t floor) override {
    std::vector<Future<void>> shards;
    for (const ShardPtr& shard : router_->shards()) shards.push_back(RaiseOn(shard, floor));
    return AllOf(std::move(shards));
  }

  Future<std::vector<absl::Status>> CheckRecords(std::vector<RecordSize> records) override {
    std::vector<absl::Status> statuses;
    statuses.reserve(records.size());
    for (const RecordSize& record : records) statuses.push_back(CheckRecord(record));
    co_return statuses;
  }

  Future<std::vector<std::uint32_t>> ShardStarts() override {
    std::vector<std::uint32_t> starts;
    for (const ShardPtr& shard : router_->shards()) starts.push_back(shard->hashes.first);
    co_return starts;
  }

  Future<std::string> OpenFence() override {
    if (!keys_.fences()) return Future<std::string>::Ready(CannotFence());
    return fences_.Open();
  }

  Future<void> CloseFence(std::string fence) override { return fences_.Close(std::move(fence)); }

  Future<void> ShutOutFormerMembers() override {
    if (!keys_.fences()) return Future<void>::Ready(CannotFence());
    return oxia::ShutOutFormerMembers(router_.get(), &fences_);
  }

  Future<void> ShutOutSession(SessionId session) override {
    if (!keys_.fences()) return Future<void>::Ready(CannotFence());
    return oxia::ShutOutSession(router_.get(), &fences_, session);
  }

  Future<void> ContainWrites(bool contain) override {
    if (!keys_.fences()) return Future<void>::Ready(CannotFence());
    if (contain) {
      containment_.Start();
    } else {
      containment_.Stop();
    }
    return Succeeded();
  }

  Future<void> Close() override {
    const auto self = shared_from_this();
    router_->Stop();
    std::vector<Future<void>> closing;
    closing.push_back(fences_.CloseOwn());
    closing.push_back(session_.Close());
    (co_await AllOf(std::move(closing))).IgnoreError();
    co_return co_await router_->Close();
  }

 private:
  Future<void> KeepAlive(bool ping) {
    std::vector<Future<void>> beats;
    beats.push_back(session_.Heartbeat(ping));
    beats.push_back(fences_.KeepAlive());
    return AllOf(std::move(beats));
  }

  Record TakeRecord(Item& item) const {
    return {std::move(item.value), session_.StatOf(item.meta)};
  }

  Future<void> RaiseOn(ShardPtr shard, std::int64_t floor) {
    Mutation put;
    put.key = fmt::format("{}raise", kScratchPrefix);
    put.version = floor;
    auto last = co_await keys_.Scribble(shard, put);
    if (last.ok() && last->version != floor) {
      co_return MakeError(Error::kUnsupported, "keeping versions needs Oxia 0.15.3 or later");
    }
    put.version.reset();
    for (std::int64_t step = 1; last.ok();) {
      last = co_await keys_.Scribble(shard, put, step);
      if (!last.ok() || last->version >= floor) break;
      if (floor - last->version > kMaxVersionsToSkip) {
        co_return MakeError(
            Error::kUnsupported,
            fmt::format("cannot raise Oxia's versions to {}: it takes a write for each, and the "
                        "limit is {}",
                        FormatCount(floor), FormatCount(kMaxVersionsToSkip)));
      }
      step = std::min(floor - last->version, kVersionsPerRequest);
    }
    co_return last.status();
  }

  const std::shared_ptr<Router> router_;
  Keyspace keys_;
  Locator locator_;
  ShardSessions session_;
  Fences fences_;
  Containment containment_;
  Tree tree_;
  NotificationStreams notifications_;
  Writer writer_;
};

absl::Status Normalize(Url& url) {
  if (url.path.empty()) url.path = "/default";
  const auto fits = [](char c) { return c > ' ' && c <= '~' && c != '/'; };
  if (!std::all_of(url.path.begin() + 1, url.path.end(), fits)) {
    return MakeError(Error::kInvalidArgument,
                     fmt::format("{} is no Oxia namespace: give one name in ASCII, as in "
                                 "oxia://host:6648/default",
                                 Quote(url.path.substr(1))));
  }
  const auto splits = url.parameters.find("splits");
  if (splits != url.parameters.end() && splits->second != "never") {
    return MakeError(Error::kInvalidArgument,
                     fmt::format("splits={} means nothing; give splits=never, or leave it out",
                                 Printable(splits->second)));
  }
  return rpc::NormalizeTls(url);
}

}  // namespace
}  // namespace oxia

Scheme OxiaScheme() {
  Scheme scheme;
  scheme.name = "oxia";
  scheme.default_port = 6648;
  scheme.parameters = {"splits", "tls"};
  scheme.normalize = oxia::Normalize;
  scheme.make = [](BackendContext context) {
    return std::make_shared<oxia::OxiaBackend>(std::move(context));
  };
  return scheme;
}

}  // namespace metastore::internal
