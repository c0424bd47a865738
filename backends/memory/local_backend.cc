#include "backends/memory/local_backend.h"

#include <fmt/core.h>

#include <map>
#include <utility>

#include "backends/schemes.h"
#include "core/async.h"
#include "core/text.h"

namespace metastore::internal {

// Carries events from any thread to one session's loop, in bounded memory.
class LocalStore::Inbox : public std::enable_shared_from_this<Inbox> {
 public:
  explicit Inbox(const BackendContext& context)
      : loop_(context.loop), listener_(context.listener) {}

  void Add(std::vector<Event> events) {
    const std::lock_guard lock(mutex_);
    if (!loop_) return;
    if (events_.empty()) loop_->Post([self = shared_from_this()] { self->Deliver(); });
    if (events_.size() >= kMaxEvents) events_ = {Event{EventType::kResync, "/"}};
    for (Event& event : events) events_.push_back(std::move(event));
  }

  void Shut() {
    const std::lock_guard lock(mutex_);
    loop_ = nullptr;
    events_.clear();
  }

 private:
  static constexpr std::size_t kMaxEvents = 1'000'000;

  void Deliver() {
    std::vector<Event> events;
    {
      const std::lock_guard lock(mutex_);
      events.swap(events_);
    }
    const auto listener = listener_.lock();
    if (!listener) return;
    for (Event& event : events) listener->OnEvent(std::move(event));
  }

  ForkSafeMutex mutex_;
  std::shared_ptr<EventLoop> loop_;
  const std::weak_ptr<BackendListener> listener_;
  std::vector<Event> events_;
};

LocalStore::LocalStore(Tree tree, std::unique_ptr<Journal> journal)
    : tree_(std::move(tree)),
      published_version_(tree_.table().next_version()),
      journal_(std::move(journal)) {}

LocalStore::~LocalStore() = default;

void LocalStore::Publish(Journal::Done done) {
  std::vector<Change> changes = tree_.table().TakeChanges();
  const std::int64_t next_version = tree_.table().next_version();
  if (changes.empty() && next_version == published_version_) {
    journal_->Await(std::move(done));
    return;
  }
  published_version_ = next_version;

  std::vector<std::pair<std::shared_ptr<Inbox>, std::vector<Event>>> mail;
  for (const auto& [session, watcher] : sessions_) {
    std::vector<Event> events;
    for (const Change& change : changes) {
      const std::optional<EventType> type = EventOf(change);
      if (type && Covers(watcher.paths, change.key)) events.push_back({*type, change.key});
    }
    if (!events.empty()) mail.emplace_back(watcher.inbox, std::move(events));
  }

  Commit commit{std::string(kDefaultNamespace), kAnyShard, next_version, {}};
  for (Change& change : changes) {
    commit.edits.push_back({kAnyShard, std::move(change.key), std::move(change.after)});
  }
  journal_->Append(std::move(commit), [mail = std::move(mail),
                                       done = std::move(done)](const absl::Status& stored) mutable {
    if (stored.ok()) {
      for (auto& [inbox, events] : mail) inbox->Add(std::move(events));
    }
    done(stored);
  });
}

LocalBackend::LocalBackend(BackendContext context, Scope scope)
    : context_(std::move(context)), caller_{scope, 0, context_.identity} {}

LocalBackend::~LocalBackend() { Leave().Detach(); }

template <typename T, typename Work>
Future<T> LocalBackend::Run(Work work, Error if_not_stored) {
  if (!store_) return Future<T>::Ready(MakeError(Error::kSessionLost, "the session is closed"));
  const std::lock_guard lock(store_->mutex_);
  if (caller_.session != 0 && !store_->sessions_.contains(caller_.session)) {
    return Future<T>::Ready(
        MakeError(Error::kSessionLost, "another session has shut this one out"));
  }
  Promise<T> promise;
  Future<T> future = promise.future();
  Result<T> result = work(store_->tree_);
  store_->Publish([promise = std::move(promise), result = std::move(result),
                   if_not_stored](const absl::Status& stored) mutable {
    if (!stored.ok()) result = MakeError(if_not_stored, MessageOf(stored));
    promise.Set(std::move(result));
  });
  return future;
}

Future<SessionInfo> LocalBackend::Join(std::shared_ptr<LocalStore> store) {
  store_ = std::move(store);
  const auto join = [this](Tree& /*tree*/) {
    // At random, so that it is new to a folder too, and to a store that this one migrates to.
    while (caller_.session == 0 || store_->sessions_.contains(caller_.session)) {
      caller_.session = context_.loop->Random() >> 1;
    }
    store_->sessions_[caller_.session].inbox = std::make_shared<LocalStore::Inbox>(context_);
    return SessionInfo{caller_.session, context_.session_timeout, TraitsOf(caller_.scope)};
  };
  return Run<SessionInfo>(join, Error::kUnavailable);
}

Future<void> LocalBackend::ShutOutSession(SessionId session) {
  return Run<void>([this, session](Tree& tree) {
    if (auto ended = store_->sessions_.extract(session)) ended.mapped().inbox->Shut();
    tree.EndSession(session);
    tree.CloseFencesOf(session);
    return absl::OkStatus();
  });
}

Future<void> LocalBackend::Leave() {
  if (!store_) return Succeeded();
  Future<void> left = LocalBackend::ShutOutSession(caller_.session);
  store_ = nullptr;
  return left;
}

Future<void> LocalBackend::Close() { return Leave(); }

Future<void> LocalBackend::Heartbeat() {
  return Run<void>([](Tree& /*tree*/) { return absl::OkStatus(); });
}

Future<std::vector<Result<std::optional<Record>>>> LocalBackend::Get(std::vector<std::string> paths,
                                                                     bool /*fresh*/) {
  using Records = std::vector<Result<std::optional<Record>>>;
  return Run<Records>([&](Tree& tree) {
    Records records;
    records.reserve(paths.size());
    for (const auto& path : paths) records.emplace_back(RecordOf(tree.table().Find(path), caller_));
    return records;
  });
}

Future<std::vector<std::string>> LocalBackend::Children(std::string path, bool /*fresh*/) {
  return Run<std::vector<std::string>>([&](Tree& tree) { return tree.Children(path); });
}

Future<std::vector<Result<Written>>> LocalBackend::Apply(std::vector<Write> writes) {
  const auto apply = [&](Tree& tree) {
    std::vector<Result<Written>> results;
    results.reserve(writes.size());
    for (Write& write : writes) results.push_back(tree.Apply(std::move(write), caller_));
    return results;
  };
  return Run<std::vector<Result<Written>>>(apply, Error::kOutcomeUnknown);
}

Future<std::vector<Result<std::vector<Written>>>> LocalBackend::Commit(std::vector<WriteSet> sets) {
  using Outcomes = std::vector<Result<std::vector<Written>>>;
  const auto commit = [&](Tree& tree) {
    Outcomes outcomes;
    outcomes.reserve(sets.size());
    for (WriteSet& set : sets) outcomes.push_back(tree.Apply(std::move(set), caller_));
    return outcomes;
  };
  return Run<Outcomes>(commit, Error::kOutcomeUnknown);
}

Future<void> LocalBackend::Scan(std::string path, ScanOptions /*options*/, PageHandler handler) {
  const Caller caller = caller_;  // the backend may be gone after a wait
  auto listing = Run<std::vector<PathRow>>([&](Tree& tree) { return tree.Subtree(path); });
  Result<std::vector<PathRow>> rows = co_await listing;
  METASTORE_CO_CHECK(rows);
  Future<void> paging = HandOutPages(*std::move(rows), caller, std::move(handler));
  co_return co_await paging;
}

Future<void> LocalBackend::Watch(std::string path) {
  return Run<void>([&](Tree& /*tree*/) {
    store_->sessions_[caller_.session].paths.insert(std::move(path));
    return absl::OkStatus();
  });
}

void LocalBackend::Unwatch(std::string path) {
  if (!store_) return;
  const std::lock_guard lock(store_->mutex_);
  const auto session = store_->sessions_.find(caller_.session);
  if (session != store_->sessions_.end()) session->second.paths.erase(path);
}

Future<void> LocalBackend::FlushWatches() {
  const std::shared_ptr<EventLoop> loop = context_.loop;
  Future<void> storing = Run<void>([](Tree& /*tree*/) { return absl::OkStatus(); });
  const absl::Status stored = co_await storing;
  METASTORE_CO_CHECK(stored);
  // Every earlier event is now in the loop's queue, ahead of this.
  Promise<void> reached;
  Future<void> delivering = reached.future();
  loop->Post([reached = std::move(reached)]() mutable { reached.Set(absl::OkStatus()); });
  co_return co_await delivering;
}

Future<std::int64_t> LocalBackend::NextSequence(std::string parent) {
  return Run<std::int64_t>([&](Tree& tree) { return tree.NextSequence(parent); });
}

Future<void> LocalBackend::AdvanceSequence(std::string parent, std::int64_t next) {
  return Run<void>([&](Tree& tree) { return tree.AdvanceSequence(parent, next, caller_); });
}

// It takes what `metastore serve` does, since that can open the same folder.
Future<std::vector<absl::Status>> LocalBackend::CheckRecords(std::vector<RecordSize> records) {
  std::vector<absl::Status> statuses(records.size());
  for (std::size_t i = 0; i < records.size(); ++i) {
    const std::string& key = records[i].path;
    if (!IsUtf8(key) || key.starts_with(Key::kInternalPrefix)) {
      statuses[i] = MakeError(Error::kUnsupported, "keys must be UTF-8, and outside __oxia/");
    }
  }
  co_return statuses;
}

Future<std::string> LocalBackend::OpenFence() {
  return Run<std::string>([&](Tree& tree) { return tree.OpenFence(caller_.session); });
}

Future<void> LocalBackend::CloseFence(std::string fence) {
  return Run<void>([&](Tree& tree) {
    tree.CloseFence(fence);
    return absl::OkStatus();
  });
}

Future<void> LocalBackend::RaiseVersions(std::int64_t floor) {
  return Run<void>([&](Tree& tree) {
    tree.table().RaiseNextVersion(floor + 1);
    return absl::OkStatus();
  });
}

namespace {

// Data outlives its stores, as it would on a server.
std::shared_ptr<LocalStore> MemoryStore(const std::string& name) {
  static ForkSafeMutex mutex;
  static auto* const stores = new std::map<std::string, std::shared_ptr<LocalStore>>();
  const std::lock_guard lock(mutex);
  std::shared_ptr<LocalStore>& store = (*stores)[name];
  if (!store) store = std::make_shared<LocalStore>(Tree(), std::make_unique<NoJournal>());
  return store;
}

class MemoryBackend final : public LocalBackend {
 public:
  using LocalBackend::LocalBackend;

  Future<SessionInfo> Connect() override { return Join(MemoryStore(context().url.path)); }
};

// Leaves "scope" only if it is "identity".
absl::Status NormalizeScope(Url& url) {
  const auto given = url.parameters.find("scope");
  if (given == url.parameters.end()) return absl::OkStatus();
  const std::string scope = ToLower(Trim(given->second));
  if (scope == "session") {
    url.parameters.erase(given);
  } else if (scope == "identity") {
    given->second = scope;
  } else {
    return MakeError(
        Error::kInvalidArgument,
        fmt::format("the scope {} is unknown; use session or identity", Quote(given->second)));
  }
  return absl::OkStatus();
}

}  // namespace

Scheme MemoryScheme() {
  Scheme scheme;
  scheme.name = "memory";
  scheme.parameters = {"scope"};
  scheme.normalize = NormalizeScope;
  scheme.make = [](BackendContext context) -> std::shared_ptr<Backend> {
    const Scope scope =
        context.url.parameters.contains("scope") ? Scope::kIdentity : Scope::kSession;
    return std::make_shared<MemoryBackend>(std::move(context), scope);
  };
  return scheme;
}

}  // namespace metastore::internal
