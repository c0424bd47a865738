// No write without registration: the gate opens only on a session that has made its member record
// and then read the flag. A coordinator waits for every member, so either it waits for this client
// or this client sees its flag.
#include "migration/client/dual_store.h"

#include <fmt/core.h>

#include <algorithm>
#include <functional>

#include "core/path.h"
#include "core/resources.h"
#include "core/store_core.h"
#include "core/text.h"
#include "migration/client/known_store.h"
#include "migration/client/participant.h"
#include "migration/client/unregistered.h"
#include "migration/raise.h"
#include "migration/roots.h"
#include "migration/versions.h"

namespace metastore::internal {
namespace {

using std::chrono::milliseconds;

constexpr Duration kRoomCheckInterval = std::chrono::seconds(1);

class DualStore : public std::enable_shared_from_this<DualStore> {
 public:
  DualStore(std::shared_ptr<StoreCore> core, Url url)
      : core_(std::move(core)),
        wake_(loop()),
        backoff_(milliseconds(20), milliseconds(2000)),
        known_(core_) {
    core_->client().member.Set("url", url.ToString());
    Enter(std::move(url));
  }

  Future<void> Run() {
    const auto self = shared_from_this();
    const Subscription closing = core_->OnClose([this] { wake_.Notify(); });
    const Subscription stats =
        core_->OnStats([this](StoreStats& figures) { figures.migration_phase = Name(phase_); });
    while (!core_->closed()) {
      const std::uint64_t moves = moves_;
      if (home_ && home_->session->ended()) LoseHome();
      const bool reconciling = home_ != nullptr;
      Future<void> step = reconciling ? Reconcile(home_) : Connect();
      const absl::Status status = co_await step;
      // A new session proves nothing yet, as the step after it may fail every time.
      if (status.ok() && reconciling) backoff_.Reset();
      if (status.ok() || moves != moves_) continue;
      if (!attached_) {
        const char* verb = IsTransient(status) ? "cannot reach " : "cannot open ";
        core_->ReportSetback(Annotate(status, verb + url_.ToString()));
      }
      if (!attached_ || !home_->session->ended()) {
        (void)co_await core_->Sleep(backoff_.Next(loop()));
      }
    }
    Withdraw();
    co_return absl::OkStatus();
  }

 private:
  EventLoop& loop() const { return *core_->loop(); }
  bool read_only() const { return core_->options().read_only; }

  // Whether `home` has a member record, and so has a part in migrations and raises.
  bool IsMember(const WatchedSession& home) const {
    return !read_only() && home.session->full().ok();
  }

  std::function<void()> Waker() {
    return [weak = weak_from_this()] {
      if (const auto self = weak.lock()) self->wake_.Notify();
    };
  }

  void Enter(Url url) {
    url_ = std::move(url);
    known_ = KnownStore(core_);
    hops_.push_back(url_);
    std::erase(via_, url_.ToString());
    via_.push_back(url_.ToString());
    core_->client().member.Set("via", Json::Array(via_));
  }

  Future<void> Connect() {
    const std::uint64_t moves = moves_;
    connecting_ = core_->NewSession(url_, read_only());
    connecting_->OpenEvenIfFull();
    const auto post = co_await WatchedSession::Open(connecting_, Waker());
    METASTORE_CO_CHECK(post);
    if (moves == moves_) {
      home_ = *post;
      connecting_ = nullptr;
    }
    co_return absl::OkStatus();
  }

  // The twins must end with their originals. The commit may still show in the target first.
  void LoseHome() {
    known_.Leave(home_->session);
    home_ = nullptr;
    attached_ = false;
    if (participant_ && participant_->home()) TakePart(Flag(participant_->flag()), nullptr);
  }

  // Reads the control records, brings the store in line with them, and waits for a change.
  Future<void> Reconcile(std::shared_ptr<WatchedSession> home) {
    if (arrival_ && IsMember(*home)) {
      const absl::Status activated = co_await Activate(home->session, *arrival_);
      if (ErrorOf(activated) != Error::kCorrupt) METASTORE_CO_CHECK(activated);
    }
    const auto control = co_await ReadControl(home->session);
    if (home != home_) co_return absl::OkStatus();
    if (ErrorOf(control) == Error::kCorrupt) co_return co_await Refuse(control.status());
    METASTORE_CO_CHECK(control);
    const Flag& flag = control->flag;
    phase_ = flag.phase;
    if (flag.phase == MigrationPhase::kCompleted) {
      co_return Move(flag, MarkerFor(flag, url_, control->marker.epoch));
    }
    hops_.assign(1, url_);

    // A client without a member record leaves the marker to those that have one.
    const Marker marker =
        arrival_ && control->marker.epoch < arrival_->epoch ? *arrival_ : control->marker;
    auto facts = co_await known_.Inspect(home->session);
    if (home != home_) co_return absl::OkStatus();
    METASTORE_CO_CHECK(facts);
    facts->epoch = marker.epoch;
    known_.Compare(home->session, *std::move(facts));
    if (home->session->ended()) co_return absl::OkStatus();

    if (IsMember(*home)) {
      arrival_.reset();
      if (const std::optional<Marker> before = MarkerBeforeRaise(*control)) {
        co_return co_await AwaitRaise(home, *control, *before);
      }
      if (marker.state == Marker::State::kProposed) co_return co_await AwaitCommit(home, marker);
    }
    if (!read_only() && (moved_subtrees_of_.lock() != home || moved_subtrees_->undecided())) {
      auto moved = co_await MovedSubtrees::Read(home->session, *control);
      if (home != home_) co_return absl::OkStatus();
      if (ErrorOf(moved) == Error::kCorrupt) co_return co_await Refuse(moved.status());
      METASTORE_CO_CHECK(moved);
      *moved_subtrees_ = *std::move(moved);
      moved_subtrees_of_ = home;
      // No watch reaches the flag of another root.
      if (moved_subtrees_->undecided()) recheck_.After(milliseconds(200), Waker());
    }
    if (IsMember(*home) && control->pulsar && !home->pulsar_entry &&
        !(flag.pauses() && TakesPart(flag))) {
      co_return co_await JoinPulsar(home);
    }
    DropLookout();
    co_return co_await Serve(home, *control, marker);
  }

  Future<void> Serve(std::shared_ptr<WatchedSession> home, Control control, Marker marker) {
    const Flag& flag = control.flag;
    const bool orphaned = flag.ours() && !control.claim;
    if (!flag.pauses() || flag.attempt != paused_for_) pause_ends_ = Time::max();
    if (flag.pauses()) {
      core_->Pause("moving to " + flag.target).Detach();
      paused_for_ = flag.attempt;
      if (flag.ours()) pause_ends_ = std::min(pause_ends_, loop().Now() + flag.max_pause);
    }
    if (!IsMember(*home) || !flag.pending() || (orphaned && flag.probes())) {
      Withdraw();
    } else if (!TakesPart(flag)) {
      TakePart(flag, home);
    }
    AcceptWrites(known_.CheckWritable(url_));
    Attach(marker);
    if (!flag.pauses()) core_->Resume();
    // In a pause too: only a member can end one whose coordinator has died.
    if (!home->session->full().ok()) co_return co_await AwaitRoom(home);
    if (!flag.pauses() || !participant_) co_return co_await wake_.Wait();

    participant_->Prepare();
    std::string reason;
    if (!participant_->broken().ok()) {
      reason = fmt::format("{} {}", LabelOf(home->session->member().Dump()),
                           MessageOf(participant_->broken()));
    } else if (orphaned) {
      reason = "its coordinator died";
    } else if (loop().Now() >= pause_ends_) {
      const auto waiting = co_await WaitingFor(home->session, flag, control.pulsar);
      METASTORE_CO_CHECK(waiting);
      reason = "writes were paused for " + FormatDuration(flag.max_pause);
      if (!waiting->empty()) reason += ", waiting for " + waiting->front();
    } else {
      (void)co_await wake_.Wait(pause_ends_);
      co_return absl::OkStatus();
    }
    if (flag.ours()) {
      const auto failed = co_await FailAttempt(home->session, flag.attempt, reason);
      co_return failed.status();
    }
    // The migration will go on without this client's records.
    home->session->End(SessionCause::kExpired, reason);
    co_return absl::OkStatus();
  }

  // Whether this session already takes part in the attempt of `flag`.
  bool TakesPart(const Flag& flag) const {
    return participant_ && participant_->home() == home_ &&
           participant_->flag().attempt == flag.attempt &&
           participant_->flag().target == flag.target;
  }

  void TakePart(const Flag& flag, const std::shared_ptr<WatchedSession>& home) {
    Withdraw();
    participant_ = std::make_shared<Participant>(core_, home, flag, [weak = weak_from_this()] {
      const auto self = weak.lock();
      if (!self) return;
      self->wake_.Notify();
      const std::shared_ptr<Participant> participant = self->participant_;
      if (!participant || !participant->committed()) return;
      self->Move(participant->flag(), *participant->committed()).IgnoreError();
    });
    participant_->Start();
  }

  void Withdraw() {
    if (participant_) std::exchange(participant_, nullptr)->Withdraw();
  }

  // Leaves for the target of a committed migration.
  absl::Status Move(const Flag& flag, const Marker& committed) {
    absl::StatusOr<Url> target = Url::Parse(flag.target);
    if (target.ok() && std::count(hops_.begin(), hops_.end(), *target) != 0) {
      target = MakeError(Error::kCorrupt, "the stores forward to each other in a circle");
    }
    const bool matches = TakesPart(flag);
    const std::shared_ptr<Participant> participant = std::exchange(participant_, nullptr);
    const std::shared_ptr<WatchedSession> old = std::exchange(home_, nullptr);
    if (matches && target.ok()) home_ = participant->HandOver();
    const std::string news = fmt::format("{} has moved to {}", url_.ToString(), flag.target);
    attached_ = false;
    moved_subtrees_ = std::make_shared<MovedSubtrees>();
    if (home_) {
      home_->changed = Waker();
      Attach(committed);
    }
    if (old)
      old->session->End(read_only() ? SessionCause::kMigration : SessionCause::kExpired, news);
    if (connecting_) std::exchange(connecting_, nullptr)->Close().Detach();
    if (participant && !home_) participant->Withdraw();
    DropLookout();
    if (!target.ok()) return Annotate(target.status(), news);

    core_->log().Info(news);
    Enter(*std::move(target));
    arrival_ = committed;
    ++moves_;
    wake_.Notify();
    return absl::OkStatus();
  }

  void Attach(const Marker& marker) {
    if (attached_ && marker.epoch == core_->dispatcher().route().epoch) return;
    if (home_->session->ended()) return;
    // A raise. The tokens of a migration's source stay good, but that comes with a new session.
    if (attached_) core_->RequireEpoch(marker.epoch);
    // Pulsar's coordinator moves the data even if no epoch is left.
    if (!marker.source.empty() && marker.source_epoch == kMaxEpoch) {
      core_->RequireEpoch(kMaxEpoch + 1);
    }
    Route route;
    route.session = home_->session;
    route.epoch = marker.epoch;
    route.translate = [table = std::make_shared<VersionTable>(route.session, marker)](
                          std::string path, Version old) {
      return table->Translate(std::move(path), old);
    };
    route.confirm = [session = route.session] { return ConfirmNotMoved(session); };
    route.admit = [moved = moved_subtrees_](std::string_view path) { return moved->Admit(path); };
    if (!route.session->full().ok()) {
      route.apply = std::bind_front(ApplyUnregistered, route.session);
    }
    attached_ = true;
    core_->Attach(std::move(route));
  }

  static Future<void> ConfirmNotMoved(std::shared_ptr<Session> session) {
    const auto control = co_await ReadControl(session);
    if (ErrorOf(control) == Error::kCorrupt) co_return absl::OkStatus();
    METASTORE_CO_CHECK(control);
    if (control->flag.phase != MigrationPhase::kCompleted) co_return absl::OkStatus();
    co_return MakeError(Error::kUnavailable, "the store has moved to " + control->flag.target);
  }

  void AcceptWrites(absl::Status refusal) {
    if (read_only()) refusal = MakeError(Error::kReadOnly, "the store was opened read-only");
    core_->dispatcher().RefuseWrites(refusal);
  }

  // Serves reads alone until something changes.
  Future<void> Refuse(const absl::Status& why) {
    // Having acknowledged, this client cannot tell whether its records live on here or there.
    if (participant_ && participant_->home() && core_->paused()) {
      home_->session->End(SessionCause::kExpired, MessageOf(why));
      return Future<void>::Ready(absl::OkStatus());
    }
    Withdraw();
    AcceptWrites(why);
    if (!attached_) Attach(Marker());
    core_->Resume();
    return wake_.Wait();
  }

  // Waits a while for a change. Then, if the store has room for a member again, gives up the
  // session that has no member record, so that the next one registers and reads the flag as any
  // other does.
  Future<void> AwaitRoom(std::shared_ptr<WatchedSession> home) {
    const absl::Status woken = co_await wake_.Wait(loop().Now() + kRoomCheckInterval);
    if (woken.ok()) co_return woken;
    const std::shared_ptr<Session> trial = core_->NewSession(url_, /*read_only=*/false);
    const absl::Status registered = co_await trial->Open();
    (void)co_await trial->Close();
    if (!registered.ok()) co_return absl::OkStatus();
    // The deletes in flight get their answers first.
    (void)co_await core_->dispatcher().Shut();
    home->session->End(SessionCause::kExpired,
                       "the store has room again, for a session that writes");
    core_->Resume();
    co_return absl::OkStatus();
  }

  // Writes nothing until the raise that the marker proposes is settled.
  Future<void> AwaitRaise(std::shared_ptr<WatchedSession> home, Control control, Marker before) {
    const std::string& attempt = control.marker.attempt;
    if (std::exchange(paused_for_, attempt) != attempt) pause_ends_ = Time::max();
    pause_ends_ = std::min(pause_ends_, loop().Now() + kLongestRaisePause);
    Future<void> drained = core_->Pause("raising fencing tokens");
    Attach(before);
    if (home->session->member()["acknowledged"].AsString() != attempt) {
      (void)co_await drained;
      Json acknowledged(attempt);
      const absl::Status told =
          co_await home->session->UpdateMemberRecord("acknowledged", acknowledged);
      if (!told.ok() && loop().Now() < pause_ends_) co_return told;
    }
    const absl::Status woken = co_await wake_.Wait(pause_ends_);
    if (woken.ok()) co_return woken;
    co_return co_await WithdrawRaise(home->session, *control.marker_record, before);
  }

  // Pulsar's coordinator waits for those that have an entry. The flag is read again afterwards.
  static Future<void> JoinPulsar(std::shared_ptr<WatchedSession> home) {
    Write write = Write::Put(
        JoinPath(kPulsarParticipants, fmt::format("id-{:016x}", home->session->id())), "");
    write.ephemeral = true;
    const auto written = co_await home->session->Commit(write);
    if (ErrorOf(written) == Error::kOutcomeUnknown) {
      co_return MakeError(Error::kUnavailable, MessageOf(written.status()));
    }
    METASTORE_CO_CHECK(written);
    home->pulsar_entry = write.path;
    co_return absl::OkStatus();
  }

  // This store is the target of an attempt, and only its source knows whether that has committed.
  Future<void> AwaitCommit(std::shared_ptr<WatchedSession> home, Marker marker) {
    const absl::Status refusal = MakeError(
        Error::kReadOnly, fmt::format("{} takes no writes until the migration from {} commits",
                                      url_.ToString(), marker.source));
    if (lookout_for_ != marker.attempt) {
      DropLookout();
      lookout_for_ = marker.attempt;
      LookOut(marker).Detach();
    }
    // The coordinator looks at the store again once its clients' last writes have landed.
    if (home->session->member()["acknowledged"].AsString() != marker.attempt) {
      if (attached_) {
        AcceptWrites(refusal);
        (void)co_await core_->dispatcher().Drain();
      }
      Json attempt(marker.attempt);
      co_return co_await home->session->UpdateMemberRecord("acknowledged", attempt);
    }
    // A client that has just come waits for the first answer, so that no commit goes unseen.
    Future<void> change = attached_ || source_seen_ ? Refuse(refusal) : wake_.Wait();
    co_return co_await change;
  }

  Future<void> LookOut(Marker marker) {
    const auto self = shared_from_this();
    const std::uint64_t turn = lookouts_;
    const absl::StatusOr<Url> url = Url::Parse(marker.source);
    const auto changed = std::make_shared<Signal>(loop());
    const std::function<void()> notify = [changed] { changed->Notify(); };
    while (url.ok() && turn == lookouts_ && !core_->closed()) {
      const std::shared_ptr<Session> source = core_->NewSession(*url, /*read_only=*/true);
      source_watcher_ = source;
      const auto post = co_await WatchedSession::Open(source, notify);
      while (post.ok()) {
        const auto control = co_await ReadControl(source);
        if (!control.ok() || turn != lookouts_) break;
        const Flag& flag = control->flag;
        if (flag.phase == MigrationPhase::kCompleted && flag.attempt == marker.attempt) {
          arrival_ = MarkerFor(flag, *url, marker.source_epoch);
        }
        source_seen_ = true;
        wake_.Notify();
        (void)co_await changed->Wait();
      }
      source->Close().Detach();
      if (turn != lookouts_) break;
      source_seen_ = true;
      wake_.Notify();
      (void)co_await core_->Sleep(milliseconds(1000));
    }
    if (!url.ok()) {
      source_seen_ = true;
      wake_.Notify();
    }
    co_return absl::OkStatus();
  }

  void DropLookout() {
    ++lookouts_;
    lookout_for_.reset();
    source_seen_ = false;
    if (source_watcher_) std::exchange(source_watcher_, nullptr)->Close().Detach();
  }

  const std::shared_ptr<StoreCore> core_;
  Signal wake_;
  Backoff backoff_;

  // The store that has the data, as far as this client knows, and all that led to it.
  Url url_;
  std::vector<std::string> via_;
  // Those passed since the last that was in service.
  std::vector<Url> hops_;
  std::uint64_t moves_ = 0;
  // The marker that the store must have, by a commit that this client has seen.
  std::optional<Marker> arrival_;
  KnownStore known_;
  std::shared_ptr<Session> connecting_;
  std::shared_ptr<WatchedSession> home_;
  // Whether calls go to `home_`.
  bool attached_ = false;
  // What has moved away under other roots. Each session reads it before its first write.
  std::shared_ptr<MovedSubtrees> moved_subtrees_ = std::make_shared<MovedSubtrees>();
  std::weak_ptr<WatchedSession> moved_subtrees_of_;
  Timer recheck_{loop()};

  MigrationPhase phase_ = MigrationPhase::kNotStarted;
  std::shared_ptr<Participant> participant_;
  std::string paused_for_;
  Time pause_ends_ = Time::max();

  // The watch on the source of a proposed marker.
  std::shared_ptr<Session> source_watcher_;
  std::optional<std::string> lookout_for_;
  std::uint64_t lookouts_ = 0;
  bool source_seen_ = false;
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
      [core, url = *std::move(parsed)] { std::make_shared<DualStore>(core, url)->Run().Detach(); });
  return StoreAccess::Adopt(core);
}

}  // namespace metastore::internal
