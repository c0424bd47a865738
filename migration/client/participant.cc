#include "migration/client/participant.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/path.h"
#include "core/text.h"
#include "migration/selection.h"

namespace metastore::internal {
namespace {

using std::chrono::milliseconds;

constexpr int kTriesBeforeReport = 3;
constexpr Duration kLongestWaitForPath = std::chrono::seconds(3);

absl::Status Withdrawn() { return MakeError(Error::kCancelled, "the attempt is over"); }

}  // namespace

Future<std::shared_ptr<WatchedSession>> WatchedSession::Open(std::shared_ptr<Session> session,
                                                             std::function<void()> changed) {
  const absl::Status opened = co_await session->Open();
  METASTORE_CO_CHECK(opened);
  const auto post = std::make_shared<WatchedSession>();
  post->session = session;
  post->changed = std::move(changed);
  WatchedSession* const self = post.get();
  post->subscriptions.push_back(session->OnChange([self] {
    if (self->session->ended()) std::function(self->changed)();
  }));

  const auto on_control = [self](const Event& event) {
    const bool noise =
        event.type == EventType::kChildrenChanged || ParentOf(event.path) == kPulsarParticipants;
    if (!noise) std::function(self->changed)();
  };
  std::vector<Future<void>> arming;
  for (const char* path : {kFlagPath, kMarkerPath, kClaimPath, kPulsarRoot}) {
    Promise<void> armed;
    arming.push_back(armed.future());
    post->subscriptions.push_back(session->Watch(path, on_control, std::move(armed)));
  }
  // No coordinator waits for a session that lacks its member record, so that one must not go on.
  post->subscriptions.push_back(
      session->Watch(MemberPath(session->id()), [self](const Event& event) {
        if (event.type != EventType::kDeleted) return;
        self->session->End(SessionCause::kExpired, "its member record is gone");
      }));
  const absl::Status watching = co_await AllOf(std::move(arming));
  if (watching.ok()) co_return post;
  session->Close().Detach();
  co_return watching;
}

Participant::Participant(std::shared_ptr<StoreCore> core, std::shared_ptr<WatchedSession> home,
                         Flag flag, std::function<void()> changed)
    : core_(std::move(core)),
      home_(std::move(home)),
      flag_(std::move(flag)),
      changed_(std::move(changed)),
      wake_(*core_->loop()) {}

void Participant::Start() { Run().Detach(); }

void Participant::Prepare() {
  if (!std::exchange(asked_, true)) wake_.Notify();
}

void Participant::Withdraw() {
  over_ = true;
  wake_.Notify();
  if (std::exchange(bound_, false)) core_->BindTenure(nullptr);
  if (session_) session_->Close().Detach();
}

std::shared_ptr<WatchedSession> Participant::HandOver() {
  if (!has_copies_ || !session_->CheckAlive() || !home_->session->CheckAlive()) {
    // The tenure stays bound: with its twins gone, it must not become valid again.
    bound_ = false;
    Withdraw();
    return nullptr;
  }
  over_ = true;
  wake_.Notify();
  return target_;
}

Future<void> Participant::Run() {
  const auto self = shared_from_this();
  Backoff backoff(milliseconds(50), milliseconds(1000));
  for (int tries = 1; !over_ && !core_->closed(); ++tries) {
    absl::Status status = co_await Reach();
    const bool reached = status.ok();
    if (reached) status = co_await Attend();
    if (over_) break;
    if (session_) session_->Close().Detach();
    const bool hopeless = !reached && (!IsTransient(status) || tries == kTriesBeforeReport);
    if (bound_ || (hopeless && asked_ && flag_.ours())) {
      broken_ = Annotate(status, "cannot prepare " + flag_.target);
      changed_();
      break;
    }
    if (hopeless) (void)co_await Report(MessageOf(status));
    (void)co_await wake_.Wait(core_->loop()->Now() + backoff.Next(*core_->loop()));
  }
  co_return absl::OkStatus();
}

Future<void> Participant::Reach() {
  const absl::StatusOr<Url> url = Url::Parse(flag_.target);
  METASTORE_CO_CHECK(url);
  session_ = core_->NewSession(*url, /*read_only=*/home_ == nullptr);
  auto opening = WatchedSession::Open(session_, [weak = weak_from_this()] {
    if (const auto self = weak.lock()) self->wake_.Notify();
  });
  const auto target = co_await opening;
  METASTORE_CO_CHECK(target);
  target_ = *target;
  if (!home_ || flag_.witness.empty()) co_return absl::OkStatus();
  const absl::Status announced = co_await session_->UpdateMemberRecord("guest", true);
  METASTORE_CO_CHECK(announced);
  const auto witness = co_await session_->Read(flag_.witness);
  METASTORE_CO_CHECK(witness);
  if (*witness) co_return absl::OkStatus();
  co_return MakeError(Error::kInvalidArgument,
                      "from this client, the URL leads to another store than the coordinator's");
}

// Does what is asked for as long as the target's session lives.
Future<void> Participant::Attend() {
  if (!asked_) (void)co_await Report("");
  bool acknowledged = false;
  while (!over_) {
    if (asked_ && !std::exchange(acknowledged, true)) {
      const absl::Status status = co_await Acknowledge();
      METASTORE_CO_CHECK(status);
    }
    // The source may be shut down before this client has read the commit there.
    const auto control = co_await ReadControl(session_);
    METASTORE_CO_CHECK(control);
    const Marker& marker = control->marker;
    if (!over_ && flag_.ours() && marker.attempt == flag_.attempt &&
        marker.state == Marker::State::kActive) {
      committed_ = marker;
      changed_();
    }
    if (!over_) (void)co_await wake_.Wait();
  }
  co_return Withdrawn();
}

Future<void> Participant::Report(std::string problem) {
  if (!home_ || !flag_.ours()) return Future<void>::Ready(absl::OkStatus());
  Json probe = Json::Object().Set("attempt", flag_.attempt);
  if (!problem.empty()) probe.Set("problem", std::move(problem));
  return home_->session->UpdateMemberRecord("probe", std::move(probe));
}

Future<void> Participant::Acknowledge() {
  (void)co_await core_->dispatcher().Shut();
  if (over_ || home_->session->ended()) co_return Withdrawn();
  bound_ = true;
  core_->BindTenure(session_);
  auto originals = co_await core_->dispatcher().ephemerals()->Collect(home_->session);
  METASTORE_CO_CHECK(originals);
  // Others go on using an excluded subtree in the source, so a lock there must not exist in both.
  const Exclusions excluded(flag_.excluded);
  for (const Entry& original : *originals) {
    if (excluded.Find(original.path) == nullptr) continue;
    co_return MakeError(Error::kMigrationFailed,
                        fmt::format("it holds {}, which is excluded", Quote(original.path)));
  }
  const absl::Status created = co_await CopyEphemerals(*std::move(originals));
  METASTORE_CO_CHECK(created);
  if (over_) co_return Withdrawn();
  has_copies_ = true;

  if (flag_.ours()) {
    Json attempt(flag_.attempt);
    const absl::Status announced =
        co_await home_->session->UpdateMemberRecord("acknowledged", attempt);
    METASTORE_CO_CHECK(announced);
  }
  // Pulsar's way to acknowledge.
  while (home_->pulsar_entry && !over_) {
    Write write = Write::Delete(*home_->pulsar_entry);
    const auto deleted = co_await home_->session->Commit(write);
    if (ErrorOf(deleted) == Error::kOutcomeUnknown) continue;
    if (ErrorOf(deleted) != Error::kNotFound) METASTORE_CO_CHECK(deleted);
    home_->pulsar_entry.reset();
    // The attempt may have failed meanwhile, and then this client must join again.
    if (over_) home_->changed();
  }
  co_return absl::OkStatus();
}

// Where versions repeat, a twin that replaced another may have hit that of a later owner.
Future<void> Participant::CheckStillOwned(std::vector<std::string> paths) {
  if (paths.empty() || session_->traits().scope == Scope::kIdentity) co_return absl::OkStatus();
  const auto originals = co_await home_->session->ReadAll(paths);
  METASTORE_CO_CHECK(originals);
  for (std::size_t i = 0; i < paths.size(); ++i) {
    const std::optional<Record>& original = (*originals)[i];
    if (original && original->stat.in_this_session) continue;
    co_return MakeError(Error::kBadVersion, Quote(paths[i]) + " changed hands as the pause began");
  }
  co_return absl::OkStatus();
}

Future<void> Participant::CopyEphemerals(std::vector<Entry> originals) {
  const Traits& traits = session_->traits();
  std::size_t bytes = 0;
  for (const Entry& original : originals) bytes += original.path.size() + traits.ephemeral_overhead;
  if (traits.max_ephemeral_bytes != 0 && bytes > traits.max_ephemeral_bytes) {
    co_return MakeError(Error::kOverloaded,
                        fmt::format("there, one session's ephemeral paths may add up to {} bytes",
                                    FormatCount(traits.max_ephemeral_bytes)));
  }
  std::vector<Write> writes;
  std::int64_t highest = 0;
  for (Entry& original : originals) {
    Write& write = writes.emplace_back(Write::Put(original.path, std::move(original.record.value)));
    write.ephemeral = write.if_absent = true;
    const std::int64_t version = original.record.stat.version.number();
    if (!flag_.ours() && session_->traits().imports_versions && version >= 0) {
      write.import_version = version;
      highest = std::max(highest, version);
    }
  }
  // Pulsar's coordinator does not do this, and a later write of a twin must get a higher revision.
  if (highest > 0) {
    const absl::Status raised = co_await session_->RaiseVersions(highest);
    METASTORE_CO_CHECK(raised);
  }
  const Time deadline = core_->loop()->Now() + kLongestWaitForPath;
  while (!writes.empty() && !over_) {
    const auto outcomes = co_await session_->CommitAll(writes);
    METASTORE_CO_CHECK(outcomes);
    std::vector<Write> unsettled;
    std::vector<std::string> paths;
    std::vector<bool> in_doubt;
    std::vector<std::string> replaced;
    for (std::size_t i = 0; i < writes.size(); ++i) {
      const Error kind = ErrorOf((*outcomes)[i]);
      if (writes[i].if_version && (kind == Error::kNone || kind == Error::kOutcomeUnknown)) {
        replaced.push_back(writes[i].path);
      }
      if (kind == Error::kNone) continue;
      if (kind != Error::kBadVersion && kind != Error::kFenced && kind != Error::kOutcomeUnknown) {
        co_return Annotate((*outcomes)[i].status(), Quote(writes[i].path));
      }
      paths.push_back(writes[i].path);
      in_doubt.push_back(kind == Error::kOutcomeUnknown);
      unsettled.push_back(std::move(writes[i]));
    }
    const absl::Status owned = co_await CheckStillOwned(std::move(replaced));
    METASTORE_CO_CHECK(owned);
    const auto found = co_await session_->ReadAll(paths);
    METASTORE_CO_CHECK(found);
    // A twin's maker has shut its gate, so after its twin was seen, it replaces no more originals.
    const auto at_home = co_await home_->session->ReadAll(std::move(paths));
    METASTORE_CO_CHECK(at_home);

    // A persistent record there is an outdated copy. Another session's is the twin of an original
    // that has ended or was taken over, unless it is ours that was.
    writes.clear();
    for (std::size_t i = 0; i < unsettled.size(); ++i) {
      const std::optional<Record>& record = (*found)[i];
      if (record && record->stat.in_this_session) continue;
      // It could land once its record has been released, and only the session's end prevents that.
      if (in_doubt[i]) {
        co_return MakeError(Error::kOutcomeUnknown,
                            "no answer to the write of " + Quote(unsettled[i].path));
      }
      if (!(*at_home)[i] || !(*at_home)[i]->stat.in_this_session) continue;
      Write& write = writes.emplace_back(std::move(unsettled[i]));
      write.if_absent = !record;
      write.if_version = record ? std::optional(record->stat.version) : std::nullopt;
      write.guard.reset();
      // Versions may repeat, and the member record goes with the twin.
      if (record && record->stat.ephemeral && session_->traits().guarded_writes) {
        write.guard = Guard{MemberPath(record->stat.session), std::nullopt};
      }
    }
    if (writes.empty()) break;
    if (core_->loop()->Now() >= deadline) {
      co_return MakeError(Error::kBadVersion, "another session has " + Quote(writes[0].path));
    }
    (void)co_await core_->Sleep(milliseconds(20));
  }
  co_return absl::OkStatus();
}

}  // namespace metastore::internal
