// DualStore takes a client through migrations. Each turn of its loop reads the store's control
// records, asks NextAction what they call for, does that, and waits for a change.
//
// Why no write is sent to a store that has moved: the write gate opens only on a session that has
// made its member record and then read the flag. A coordinator sets the flag and then waits for
// every member. So either the coordinator waits for this client, or this client sees the flag.
// A session on a full store has no member record; unregistered.cc protects its deletes.
//
// Why no move can take away a capability unnoticed: the flag lists what the target lacks. A client
// that uses one of those fails the attempt in the pause, even if it has acknowledged. If the commit
// wins that race, or the client was away, its calls that need the capability fail from then on.
#include "migration/client/dual_store.h"

#include <fmt/format.h>

#include <algorithm>
#include <functional>

#include "core/capabilities.h"
#include "core/path.h"
#include "core/reconnector.h"
#include "core/resources.h"
#include "core/text.h"
#include "migration/client/known_store.h"
#include "migration/client/next_action.h"
#include "migration/client/participant.h"
#include "migration/client/source_watcher.h"
#include "migration/client/unregistered.h"
#include "migration/operator/operator.h"
#include "migration/raise.h"
#include "migration/roots.h"
#include "migration/versions.h"

namespace metastore::internal {
namespace {

constexpr Duration kRoomCheckInterval = std::chrono::seconds(1);
constexpr Duration kOtherRootsPoll = milliseconds(200);
constexpr Duration kMovedRootsPoll = std::chrono::seconds(2);

// `known` is the marker by which calls go to this session.
Future<void> ConfirmNotMoved(std::shared_ptr<Session> session, Marker known) {
  const auto control = co_await ReadControl(session);
  if (ErrorOf(control) == Error::kCorrupt) co_return absl::OkStatus();
  METASTORE_CO_CHECK(control);
  if (control->flag.phase == MigrationPhase::kCompleted && !Supersedes(known, *control)) {
    co_return MakeError(Error::kUnavailable, "the store has moved to " + control->flag.target);
  }
  const Marker present = CommitShownIn(*control).value_or(control->marker);
  if (present.epoch <= known.epoch || present.attempt == known.attempt) co_return absl::OkStatus();
  co_return MakeError(Error::kUnavailable, "the store has moved away and back");
}

// Makes this session's entry among Pulsar's participants, which is whom Pulsar's coordinator waits
// for. As with a member record, the flag must be read after that, and the next Serve does so.
Future<void> JoinPulsar(std::shared_ptr<WatchedSession> store) {
  Write write = Write::Put(
      JoinPath(kPulsarParticipants, fmt::format("id-{:016x}", store->session->id())), "");
  write.ephemeral = true;
  const auto written = co_await retrying::Commit(store->session, write);
  if (ErrorOf(written) == Error::kOutcomeUnknown) {
    co_return MakeError(Error::kUnavailable, MessageOf(written.status()));
  }
  METASTORE_CO_CHECK(written);
  store->pulsar_entry = write.path;
  co_return absl::OkStatus();
}

class DualStore final : public Reconnector {
 public:
  DualStore(const std::shared_ptr<StoreCore>& core, const Url& url)
      : Reconnector(core, url),
        known_(core),
        closing_(core->OnClose([this] { Wake(); })),
        first_uses_(core->used_capabilities()->added().Add([this] {
          if (this->core()->paused()) Wake();
        })),
        stats_(core->OnStats([this](StoreStats& stats) { stats.migration_phase = Name(phase_); })) {
    core->client().member.Set("url", url.ToString());
    NoteUrl();
  }

  ~DualStore() override { Withdraw(); }

 private:
  bool read_only() const { return core()->options().read_only; }
  bool member() const { return !read_only() && session()->full().ok(); }

  // A callback that calls `method`, for as long as this exists.
  std::function<void()> Callback(void (DualStore::*method)() = &DualStore::Wake) {
    return [this, weak = weak_from_this(), method] {
      if (const auto self = weak.lock()) (this->*method)();
    };
  }
  void Wake() { wake_.Notify(); }

  void NoteUrl() {
    // After a move back, the stores that came after this one are no longer on the way to it.
    const auto is_this = [this](const std::string& text) {
      const absl::StatusOr<Url> passed = Url::Parse(text);
      return passed.ok() && ShareServers(*passed, url()) && passed->path == url().path;
    };
    const auto earlier = std::ranges::find_if(via_, is_this);
    const bool came_back = earlier != via_.end();
    via_.erase(earlier, via_.end());
    via_.push_back(url().ToString());
    core()->client().member.Set("via", Json::Array(via_));
    if (came_back && current_) session()->UpdateMemberRecord("via", Json::Array(via_)).Detach();
  }

  Future<void> Open(std::shared_ptr<Session> session) override {
    const auto watched = co_await WatchedSession::Open(session, Callback());
    METASTORE_CO_CHECK(watched);
    if (!IsOpening(session)) co_return absl::OkStatus();
    current_ = *watched;
    Replace(session);
    co_return absl::OkStatus();
  }

  // The source session is gone, so close the target session to drop our copies of its ephemeral
  // records. Keep watching the target, though: the commit may show there first.
  void OnSessionEnded() override {
    known_.Leave(session());
    current_ = nullptr;
    if (participant_ && participant_->source()) TakePart(Flag(participant_->flag()), nullptr);
  }

  // A commit can show in the target during any wait, and then Move has replaced `current_`. So each
  // wait is followed by a check that this is still the same session.
  Future<void> Serve() override {
    const std::shared_ptr<WatchedSession> store = current_;
    if (source_watcher_ && source_watcher_->committed()) {
      committed_marker_ = source_watcher_->committed();
    }
    if (committed_marker_ && member()) {
      const absl::Status activated = co_await Activate(store->session, *committed_marker_);
      if (ErrorOf(activated) != Error::kCorrupt) METASTORE_CO_CHECK(activated);
    }
    auto control = co_await ReadControl(store->session);
    if (store != current_) co_return absl::OkStatus();
    if (control.ok() && LearnOfCommit(*control)) co_return absl::OkStatus();
    // A client without a member record cannot end the forwarding, so it ignores that flag.
    if (control.ok() && committed_marker_ && Supersedes(*committed_marker_, *control)) {
      control->flag = Flag();
    }
    // A store that only forwards need not have what the options require.
    const bool forwards = control.ok() && control->flag.phase == MigrationPhase::kCompleted;
    if (!forwards && (control.ok() || ErrorOf(control) == Error::kCorrupt)) {
      const absl::Status suits = EndIfUnsuitable(*store->session);
      METASTORE_CO_CHECK(suits);
    }
    if (ErrorOf(control) == Error::kCorrupt) co_return co_await ServeReadsOnly(control.status());
    METASTORE_CO_CHECK(control);
    phase_ = control->flag.phase;
    // A client without a member record did not activate the marker above, so it may have read the
    // marker from before the commit. It then goes by the one that the commit implies.
    const bool outdated = committed_marker_ && control->marker.epoch < committed_marker_->epoch;
    const Marker marker = outdated ? *committed_marker_ : control->marker;

    const Action action = Decide(*control, marker);
    if (action == Action::kMoveToTarget) {
      co_return Move(control->flag, MarkerFor(control->flag, url(), control->marker.epoch));
    }
    hops_.clear();
    auto facts = co_await known_.Inspect(store->session);
    if (store != current_) co_return absl::OkStatus();
    METASTORE_CO_CHECK(facts);
    facts->epoch = marker.epoch;
    known_.Compare(store->session, *std::move(facts));
    if (store->session->ended()) co_return absl::OkStatus();
    if (member()) committed_marker_.reset();
    if (action == Action::kPauseForRaise) co_return co_await PauseForRaise(*control);
    if (action == Action::kAwaitCommit) co_return co_await AwaitCommit(marker);

    if (!read_only() && (moved_subtrees_of_.lock() != store || !moved_subtrees_->empty())) {
      auto moved = co_await MovedSubtrees::Read(store->session, *control);
      if (store != current_) co_return absl::OkStatus();
      if (ErrorOf(moved) == Error::kCorrupt) co_return co_await ServeReadsOnly(moved.status());
      METASTORE_CO_CHECK(moved);
      *moved_subtrees_ = *std::move(moved);
      moved_subtrees_of_ = store;
      // No watch reaches the flag of another root, whose move may yet fail or be reversed.
      if (!moved_subtrees_->empty()) {
        recheck_.After(moved_subtrees_->undecided() ? kOtherRootsPoll : kMovedRootsPoll,
                       Callback());
      }
    }
    // Time has passed, and the participant may have failed meanwhile.
    co_return co_await FollowFlag(Decide(*control, marker), *control, marker);
  }

  // Whether the store's own flag shows a commit that this client did not know of.
  bool LearnOfCommit(const Control& control) {
    std::optional<Marker> shown = CommitShownIn(control);
    if (!shown || (committed_marker_ && committed_marker_->attempt == shown->attempt)) return false;
    committed_marker_ = std::move(shown);
    return true;
  }

  // A session that will serve no calls is ended, so that no coordinator waits for it.
  absl::Status EndIfUnsuitable(Session& session) {
    absl::Status suits = CheckRequired(core()->options(), session);
    if (!suits.ok()) session.End(SessionCause::kExpired, MessageOf(suits));
    return suits;
  }

  // What this client uses, and would lose in the move of `flag`.
  Capabilities AtStake(const Flag& flag) const {
    return core()->used_capabilities()->Among(flag.lacks);
  }

  Action Decide(const Control& control, const Marker& marker) {
    const Flag& flag = control.flag;
    ClientState self;
    self.member = member();
    self.joined_pulsar = current_->pulsar_entry.has_value();
    self.takes_part = TakesPart(flag);
    self.cannot_prepare =
        (self.takes_part && !participant_->broken().ok()) || !AtStake(flag).empty();
    self.marker = marker.state;
    if (flag.pauses() && flag.ours()) self.pause_ends = PauseEnds(flag.attempt, flag.max_pause);
    return NextAction(control, self, loop().Now());
  }

  // When the pause for `attempt` has lasted `limit`, counted from the first call for it.
  Time PauseEnds(const std::string& attempt, Duration limit) {
    return pause_ends_.try_emplace(attempt, loop().Now() + limit).first->second;
  }

  Future<void> FollowFlag(Action action, Control control, Marker marker) {
    if (action == Action::kJoinPulsar) return JoinPulsar(current_);
    const Flag& flag = control.flag;
    StopWatchingSource();
    if (flag.pauses()) core()->Pause("moving to " + flag.target).Detach();
    if (action == Action::kServe || action == Action::kPause) {
      Withdraw();
    } else if (!TakesPart(flag)) {
      TakePart(flag, current_);
    }
    RefuseWrites(known_.CheckWritable(url()));
    SendCallsHere(marker);
    if (!flag.pauses()) {
      pause_ends_.clear();
      core()->Resume();
    }
    // In a pause too: only a member can end one whose coordinator has died.
    if (!session()->full().ok()) return AwaitRoom(session());
    if (action == Action::kFailAttempt || action == Action::kEndSession) return GiveUp(control);
    if (flag.keeps_lists && participant_) participant_->KeepLists();
    if (!flag.list_samples.empty() && participant_) participant_->TryLogins(flag.list_samples);
    if (flag.copy_early && participant_) participant_->CopyEarly(flag.minds_acls);
    if (action != Action::kPauseAndAcknowledge) return wake_.Wait();
    participant_->Prepare();
    return WaitUntil(flag.ours() ? PauseEnds(flag.attempt, flag.max_pause) : Time::max());
  }

  Future<void> WaitUntil(Time deadline) {
    (void)co_await wake_.Wait(deadline);
    co_return absl::OkStatus();
  }

  // Ends a pause that cannot lead to a commit with this client in it.
  Future<void> GiveUp(Control control) {
    const std::shared_ptr<Session> source = session();
    const Flag& flag = control.flag;
    std::string reason = "its coordinator died";
    if (!participant_->broken().ok()) {
      reason =
          fmt::format("{} {}", LabelOf(source->member().Dump()), MessageOf(participant_->broken()));
    } else if (const Capabilities lost = AtStake(flag); !lost.empty()) {
      reason = fmt::format("{} has begun to use {}, which the target lacks",
                           LabelOf(source->member().Dump()), fmt::join(NamesOf(lost), " and "));
    } else if (!control.orphaned()) {
      const auto waiting = co_await WaitingFor(source, flag, control.pulsar);
      METASTORE_CO_CHECK(waiting);
      reason = "writes were paused for " + FormatDuration(flag.max_pause);
      if (!waiting->empty()) reason += ", waiting for " + waiting->front();
    }
    if (!flag.ours()) {
      source->End(SessionCause::kExpired, reason);
      co_return absl::OkStatus();
    }
    const auto failed = co_await FailAttempt(source, flag.attempt, reason);
    co_return failed.status();
  }

  // Whether this session already takes part in the attempt of `flag`.
  bool TakesPart(const Flag& flag) const {
    return participant_ && participant_->source() == current_ &&
           participant_->flag().attempt == flag.attempt &&
           participant_->flag().target == flag.target;
  }

  void TakePart(const Flag& flag, const std::shared_ptr<WatchedSession>& source) {
    Withdraw();
    participant_ = std::make_shared<Participant>(core(), source, flag,
                                                 Callback(&DualStore::OnParticipantChange));
    participant_->Run();
  }

  void OnParticipantChange() {
    Wake();
    const std::shared_ptr<Participant> participant = participant_;
    if (!participant || !participant->committed()) return;
    Move(participant->flag(), *participant->committed()).IgnoreError();
  }

  void Withdraw() {
    if (participant_) std::exchange(participant_, nullptr)->Withdraw();
  }

  // Leaves for the target of a committed migration. If the target session has copies of all our
  // ephemeral records, it takes over the tenure, and locks stay held. Otherwise the tenure ends.
  absl::Status Move(const Flag& flag, const Marker& committed) {
    absl::StatusOr<Url> target = Url::Parse(flag.target);
    // A move back may overtake this client, and so lead it through a store for a second time.
    if (target.ok() && std::ranges::count(hops_, url()) == 2) {
      target = MakeError(Error::kCorrupt, "the stores forward to each other in a circle");
    }
    const std::string news = fmt::format("{} has moved to {}", url().ToString(), flag.target);
    const std::shared_ptr<Session> old = session();
    current_ = TakesPart(flag) && target.ok() ? participant_->HandOver() : nullptr;
    if (current_ && !CheckRequired(core()->options(), *current_->session).ok()) {
      std::exchange(current_, nullptr)->session->Close().Detach();
    }
    Forfeit(flag, news);
    Replace(current_ ? current_->session : nullptr);
    moved_subtrees_ = std::make_shared<MovedSubtrees>();
    if (current_) {
      current_->changed = Callback();
      SendCallsHere(committed);
    }
    if (old) old->End(read_only() ? SessionCause::kMigration : SessionCause::kExpired, news);
    Withdraw();
    StopWatchingSource();
    if (!target.ok()) return Annotate(target.status(), news);

    core()->log().Info(news);
    hops_.push_back(url());
    Redirect(*std::move(target));
    NoteUrl();
    known_ = KnownStore(core());
    committed_marker_ = committed;
    Wake();
    return absl::OkStatus();
  }

  void Forfeit(const Flag& flag, std::string_view news) {
    for (const Capability lost : AtStake(flag)) {
      const std::string why = fmt::format(
          "this client uses {}, but {}, which lacks that; open the store again to go on without it",
          Name(lost), news);
      core()->used_capabilities()->Forfeit(lost, MakeError(Error::kUnsupported, why));
    }
  }

  void SendCallsHere(const Marker& marker) {
    if (attached() && marker.epoch == core()->dispatcher().route().epoch) return;
    if (session()->ended()) return;
    // A new epoch within one session is a raise, which outdates the tokens before it. A migration
    // comes with a new session, and its source's tokens stay good.
    if (attached()) core()->continuity().RequireEpoch(marker.epoch);
    // Pulsar's coordinator moves the data even if no epoch is left.
    if (!marker.source.empty() && marker.source_epoch == kMaxEpoch) {
      core()->continuity().RequireEpoch(kMaxEpoch + 1);
    }
    Route route;
    route.session = session();
    route.epoch = marker.epoch;
    route.translate = std::bind_front(&VersionTable::Translate,
                                      std::make_shared<VersionTable>(session(), marker));
    route.confirm = std::bind_front(ConfirmNotMoved, session(), marker);
    route.admit = std::bind_front(&MovedSubtrees::Admit, moved_subtrees_);
    if (!session()->full().ok()) route.apply = std::bind_front(ApplyUnregistered, session());
    Attach(std::move(route));
  }

  // Fails writes with `refusal`. An OK status accepts them again, unless the store is read-only.
  void RefuseWrites(absl::Status refusal) {
    if (read_only()) refusal = MakeError(Error::kReadOnly, "the store was opened read-only");
    core()->dispatcher().RefuseWrites(refusal);
  }

  // Serves reads, and fails writes with `why`, until the control records or the session change.
  Future<void> ServeReadsOnly(const absl::Status& why) {
    // Having acknowledged, this client cannot tell whether its records live on here or there.
    if (participant_ && participant_->source() && core()->paused()) {
      session()->End(SessionCause::kExpired, MessageOf(why));
      return Succeeded();
    }
    Withdraw();
    RefuseWrites(why);
    if (!attached()) SendCallsHere(Marker());
    core()->Resume();
    return wake_.Wait();
  }

  // Waits a while for a change. Then, if the store has room for a member again, gives up the
  // session that has no member record, so that the next one registers and reads the flag as any
  // other does.
  Future<void> AwaitRoom(std::shared_ptr<Session> unregistered) {
    const absl::Status woken = co_await wake_.Wait(loop().Now() + kRoomCheckInterval);
    if (woken.ok()) co_return woken;
    const std::shared_ptr<Session> trial = core()->NewSession(url(), /*read_only=*/false);
    const absl::Status registered = co_await trial->Open();
    (void)co_await trial->Close();
    if (!registered.ok()) co_return absl::OkStatus();
    // The deletes in flight get their answers first.
    (void)co_await core()->dispatcher().Shut();
    unregistered->End(SessionCause::kExpired,
                      "the store has room again, for a session that writes");
    core()->Resume();
    co_return absl::OkStatus();
  }

  // Writes nothing until the raise that the marker proposes is settled.
  Future<void> PauseForRaise(Control control) {
    const std::shared_ptr<Session> store = session();
    const Marker before = *MarkerBeforeRaise(control);
    const std::string& attempt = control.marker.attempt;
    const Time deadline = PauseEnds(attempt, kLongestRaisePause);
    Future<void> drained = core()->Pause("raising fencing tokens");
    SendCallsHere(before);
    if (store->member()["acknowledged"].AsString() != attempt) {
      (void)co_await drained;
      Json acknowledged(attempt);
      const absl::Status told = co_await store->UpdateMemberRecord("acknowledged", acknowledged);
      if (!told.ok() && loop().Now() < deadline) co_return told;
    }
    const absl::Status woken = co_await wake_.Wait(deadline);
    if (woken.ok()) co_return woken;
    co_return co_await WithdrawRaise(store, *control.marker_record, before);
  }

  // This store is the target of an attempt, and only its source knows whether that has committed.
  Future<void> AwaitCommit(Marker marker) {
    const std::shared_ptr<Session> store = session();
    const absl::Status refusal = MakeError(
        Error::kReadOnly, fmt::format("{} takes no writes until the migration from {} commits",
                                      url().ToString(), marker.source));
    if (!source_watcher_ || source_watcher_->attempt() != marker.attempt) {
      StopWatchingSource();
      source_watcher_ = std::make_shared<SourceWatcher>(core(), marker, Callback());
      source_watcher_->Run();
    }
    // The coordinator looks at the store again once its clients' last writes have landed.
    if (store->member()["acknowledged"].AsString() != marker.attempt) {
      if (attached()) {
        RefuseWrites(refusal);
        (void)co_await core()->dispatcher().Drain();
      }
      Json attempt(marker.attempt);
      co_return co_await store->UpdateMemberRecord("acknowledged", attempt);
    }
    // The calls of a client that has just come wait for the first look at the source. If that shows
    // the commit, they need not be refused.
    const bool known = attached() || source_watcher_->has_looked();
    Future<void> change = known ? ServeReadsOnly(refusal) : wake_.Wait();
    co_return co_await change;
  }

  void StopWatchingSource() {
    if (source_watcher_) std::exchange(source_watcher_, nullptr)->Stop();
  }

  Signal wake_{loop()};
  // The present session, with its watches on the control records.
  std::shared_ptr<WatchedSession> current_;
  // Every URL that led to the present one. The member record lists them, for `migrate retire`.
  std::vector<std::string> via_;
  // The URLs left since the last store that was in service, to notice forwarding in a circle.
  std::vector<Url> hops_;
  // The marker that the store must have, by a commit that this client has seen.
  std::optional<Marker> committed_marker_;
  KnownStore known_;
  // What has moved away under other roots. Each session reads it before its first write.
  std::shared_ptr<MovedSubtrees> moved_subtrees_ = std::make_shared<MovedSubtrees>();
  std::weak_ptr<WatchedSession> moved_subtrees_of_;
  Timer recheck_{loop()};

  MigrationPhase phase_ = MigrationPhase::kNotStarted;
  std::shared_ptr<Participant> participant_;
  std::shared_ptr<SourceWatcher> source_watcher_;
  // For each attempt (a migration's or a raise's) that has paused this client: the time at which
  // the client stops waiting and ends that pause itself. It is set when the client first sees the
  // pause, so a new session does not restart the clock. It is cleared when writes resume.
  std::map<std::string, Time> pause_ends_;
  const Subscription closing_;
  const Subscription first_uses_;
  const Subscription stats_;
};

}  // namespace

absl::StatusOr<Store> OpenDualStore(std::string_view url, const Options& options) {
  absl::StatusOr<Url> parsed = CheckOpening(url, options);
  if (!parsed.ok()) return parsed.status();
  std::shared_ptr<StoreCore> core;
  try {
    core = std::make_shared<StoreCore>(options);
  } catch (const std::system_error& error) {
    return Annotate(OutOfResources(error), "cannot open " + parsed->ToString());
  }
  core->loop()->Post(
      [core, url = *std::move(parsed)] { std::make_shared<DualStore>(core, url)->Run(); });
  return StoreAccess::Adopt(core);
}

}  // namespace metastore::internal
