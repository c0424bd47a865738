// Makes up for two things that a Pulsar 5.0.1 broker gets wrong while it has the old store's URL.
//
// It waits for the end of transactions by watching an event stream, and the watches that it set
// before the move stay on the old store. So the bridge adds a key to the old store's stream. The
// key carries nothing: it makes the broker read its open transactions again, from the new store.
//
// It writes a topic's record without the index entries for its properties. So the bridge writes the
// same value again, with them.
#include "migration/pulsar/bridge.h"

#include <fmt/core.h>

#include <map>
#include <set>

#include "core/path.h"
#include "core/text.h"
#include "migration/pulsar/layout.h"
#include "migration/pulsar/pulsar.h"
#include "migration/seal/seal.h"

namespace metastore::internal {
namespace {

// A wake-up is lost on a broker that is cut off from the old store or has yet to switch, and the
// pause can refuse an event altogether. So each stream that has operations is woken this often.
constexpr Duration kRewakeInterval = std::chrono::seconds(2);
// Longer than the session of a bridge that has died can last.
constexpr Duration kLongestWaitForClaim = std::chrono::seconds(15);

using BridgeListener = std::function<void(std::string_view)>;

// Lasts for one session with each store.
class Bridge {
 public:
  Bridge(std::shared_ptr<Operator> op, std::shared_ptr<Session> source, BridgeListener on_step)
      : op_(std::move(op)),
        source_(std::move(source)),
        on_step_(std::move(on_step)),
        wake_(op_->loop()) {}

  // OK if it was stopped.
  Future<void> Run() {
    subscriptions_.push_back(op_->stops().Add([this](const std::string&) {
      stopped_ = true;
      wake_.Notify();
    }));
    absl::Status status = co_await Claim();
    if (status.ok()) status = co_await AwaitCommit();
    if (status.ok()) status = co_await Serve();
    subscriptions_.clear();
    if (target_) (void)co_await target_->Close();
    (void)co_await source_->Close();
    co_return stopped_ ? absl::OkStatus() : status;
  }

 private:
  Time Now() const { return op_->loop().Now(); }

  void Tell(std::string_view step) const {
    if (on_step_) op_->callbacks()->Post([tell = on_step_, step] { tell(step); });
  }

  Future<void> Rest(Time until) {
    (void)co_await wake_.Wait(until);
    co_return stopped_ ? MakeError(Error::kCancelled, "it was stopped") : absl::OkStatus();
  }

  Future<void> WatchFor(Session& store, std::string path) {
    Promise<void> armed;
    Future<void> watching = armed.future();
    const auto listener = [this](const Event& event) { Note(event); };
    subscriptions_.push_back(store.Watch(std::move(path), listener, std::move(armed)));
    return watching;
  }

  void Note(const Event& event) {
    const std::string_view parent = ParentOf(event.path);
    if (event.type == EventType::kResync) {
      check_all_topics_ = true;
    } else if (event.type == EventType::kChildrenChanged) {
      return;
    } else if (pulsar::IsTopic(event.path)) {
      changed_topics_.insert(event.path);
    } else if (parent == pulsar::kSegmentEvents || parent == pulsar::kSubscriptionEvents) {
      streams_.insert(event.path.substr(0, event.path.rfind('-')));
    }
    wake_.Notify();
  }

  // Two bridges would answer each other's writes of a topic without end.
  Future<void> Claim() {
    const auto control = co_await ReadControl(source_);
    METASTORE_CO_CHECK(control);
    if (!control->pulsar) {
      co_return MakeError(Error::kMigrationFailed,
                          "Pulsar does not use " + op_->source().ToString() +
                              "; name the ZooKeeper that its brokers were started with");
    }
    const auto sealed = co_await IsSealed(source_);
    METASTORE_CO_CHECK(sealed);
    if (*sealed) {
      co_return MakeError(Error::kMigrationFailed,
                          "the store is sealed, and a bridge must write to it; run `migrate seal "
                          "--undo` first");
    }
    Write claim = Write::Put(pulsar::kBridgePath, source_->member().Dump());
    claim.ephemeral = true;
    const Time deadline = Now() + kLongestWaitForClaim;
    while (Now() < deadline) {
      const auto claimed = co_await Swap(source_, std::nullopt, claim);
      if (ErrorOf(claimed) != Error::kBadVersion) METASTORE_CO_CHECK(claimed);
      // This bridge's own earlier session wrote the same value, and its record is about to go.
      if (claimed.ok() && claimed->stat.in_this_session) co_return absl::OkStatus();
      const absl::Status rested = co_await Rest(Now() + std::chrono::seconds(1));
      METASTORE_CO_CHECK(rested);
    }
    co_return MakeError(Error::kMigrationFailed, "another bridge is running, and one is enough");
  }

  Future<void> AwaitCommit() {
    absl::Status status = co_await WatchFor(*source_, kPulsarFlagPath);
    for (bool told = false; status.ok(); told = true) {
      const auto control = co_await ReadControl(source_);
      METASTORE_CO_CHECK(control);
      if (control->flag.phase == MigrationPhase::kCompleted) {
        co_return co_await OpenTarget(control->flag.target);
      }
      if (!told) Tell("waiting");
      status = co_await Rest(Now() + kRewakeInterval);
    }
    co_return status;
  }

  Future<void> OpenTarget(std::string text) {
    const absl::StatusOr<Url> url = Url::Parse(text);
    METASTORE_CO_CHECK(url);
    const auto target = co_await op_->Dial(*url, /*read_only=*/false);
    METASTORE_CO_CHECK(target);
    target_ = *target;
    std::vector<Future<void>> watching;
    for (const char* path :
         {pulsar::kTopics, pulsar::kSegmentEvents, pulsar::kSubscriptionEvents}) {
      watching.push_back(WatchFor(*target_, path));
    }
    co_return co_await AllOf(std::move(watching));
  }

  Future<void> Serve() {
    Time next_survey = Now();
    for (bool told = false;; told = true) {
      absl::Status status;
      if (Now() >= next_survey) {
        status = co_await Survey(pulsar::kOperations);
        next_survey = Now() + kRewakeInterval;
      }
      if (status.ok()) status = co_await WakeStreams();
      if (status.ok() && std::exchange(check_all_topics_, false)) {
        status = co_await Survey(pulsar::kTopics);
      }
      if (status.ok()) status = co_await IndexTopics();
      if (status.ok() && !told) Tell("bridging");
      if (status.ok()) status = co_await Rest(next_survey);
      if (status.ok() && !source_->CheckAlive()) {
        status = MakeError(Error::kSessionLost, source_->detail());
      }
      METASTORE_CO_CHECK(status);
    }
  }

  // Notes the work that the target's records at `root` may need.
  Future<void> Survey(std::string root) {
    const PageHandler note = [this](const std::vector<Entry>& page) {
      for (const Entry& entry : page) {
        if (pulsar::IsTopic(entry.path)) changed_topics_.insert(entry.path);
        if (auto stream = pulsar::EventStreamOf(entry.record.value)) streams_.insert(*stream);
      }
      return Succeeded();
    };
    co_return co_await target_->Scan(root, ScanOptions(), note);
  }

  // A broker heeds only a key that sorts after all that it has seen, so the source numbers them.
  Future<void> WakeStreams() {
    std::vector<Write> writes;
    for (const std::string& stream : std::exchange(streams_, {})) {
      Write& write = writes.emplace_back(Write::Put(stream + std::string(pulsar::kWakeUpMark), ""));
      write.ephemeral = write.sequential = true;
    }
    const auto made = co_await retrying::CommitAll(source_, std::exchange(writes, {}));
    METASTORE_CO_CHECK(made);
    for (const Result<Written>& written : *made) {
      METASTORE_CO_CHECK(written);
      writes.push_back(Write::Delete(written->path));
    }
    const auto removed = co_await retrying::CommitAll(source_, std::move(writes));
    co_return removed.status();
  }

  Future<void> IndexTopics() {
    const std::vector<std::string> paths(changed_topics_.begin(), changed_topics_.end());
    changed_topics_.clear();
    const auto records = co_await retrying::ReadAll(target_, paths);
    METASTORE_CO_CHECK(records);
    std::vector<Write> writes;
    for (std::size_t i = 0; i < paths.size(); ++i) {
      const std::optional<Record>& record = (*records)[i];
      if (!record) indexed_.erase(paths[i]);
      if (!record || indexed_[paths[i]] == record->stat.version) continue;
      const auto placement = pulsar::PlacementOf(paths[i], record->value);
      if (!placement.ok()) {
        op_->log().Warn(
            fmt::format("cannot index {}: {}", Quote(paths[i]), MessageOf(placement.status())));
      }
      if (!placement.ok() || *placement == nullptr) continue;
      Write& write = writes.emplace_back(Write::Put(paths[i], record->value));
      write.if_version = record->stat.version;
      write.placement = *placement;
    }
    const auto outcomes = co_await retrying::CommitAll(target_, std::move(writes));
    METASTORE_CO_CHECK(outcomes);
    for (const Result<Written>& written : *outcomes) {
      // A broker wrote or deleted the topic meanwhile, and its event brings us back here.
      if (ErrorOf(written) == Error::kBadVersion) continue;
      METASTORE_CO_CHECK(written);
      indexed_[written->path] = written->stat.version;
    }
    co_return absl::OkStatus();
  }

  const std::shared_ptr<Operator> op_;
  const std::shared_ptr<Session> source_;
  const BridgeListener on_step_;
  std::shared_ptr<Session> target_;
  Signal wake_;
  std::vector<Subscription> subscriptions_;
  bool stopped_ = false;

  // Work to do.
  std::set<std::string> streams_;
  std::set<std::string> changed_topics_;
  bool check_all_topics_ = true;
  // The version that this bridge gave each topic, so that it does not answer its own write.
  std::map<std::string, std::optional<Version>> indexed_;
};

}  // namespace

Future<void> RunBridge(std::shared_ptr<Operator> op, BridgeListener on_step) {
  while (true) {
    const auto source = co_await op->Dial(op->source(), /*read_only=*/false);
    if (ErrorOf(source) == Error::kCancelled) co_return absl::OkStatus();
    METASTORE_CO_CHECK(source);
    Bridge bridge(op, *source, on_step);
    const absl::Status status = co_await bridge.Run();
    // A new bridge makes up for all that this one missed. A store that stays away fails its Dial.
    if (!IsTransient(status) && ErrorOf(status) != Error::kOutcomeUnknown) co_return status;
    op->log().Warn("the bridge starts again: " + MessageOf(status));
    (void)co_await Sleep(op->loop(), std::chrono::seconds(1));
  }
}

}  // namespace metastore::internal
