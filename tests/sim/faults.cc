// The faults of a run. Each run arms a few kinds only, since a fault that needs one kind again and
// again is hidden by a run that has them all.
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <limits>
#include <map>
#include <set>

#include "core/path.h"
#include "core/store_core.h"
#include "tests/sim/simulation.h"

namespace metastore::simulation {
namespace {

using std::chrono::milliseconds;
using testing::Fault;
using testing::Operation;
using testing::Outage;
using testing::Room;
using testing::Server;

// By then a client that is cut off has given its session up, and the server is about to.
constexpr Duration kLease = kSessionTimeout * 9 / 10;

class Nemesis : public std::enable_shared_from_this<Nemesis> {
 public:
  explicit Nemesis(Simulation& sim) : sim_(sim), cluster_(sim.cluster()) {}

  void Start() {
    static constexpr std::array kKinds = {
        &Nemesis::LoseMessages,    &Nemesis::DelayMessages, &Nemesis::LandLate,
        &Nemesis::Partition,       &Nemesis::StopServer,    &Nemesis::Expire,
        &Nemesis::Strand,          &Nemesis::Pause,         &Nemesis::Restart,
        &Nemesis::Muffle,          &Nemesis::Lag,           &Nemesis::Tamper,
        &Nemesis::ShortenTimeouts, &Nemesis::FillUp,        &Nemesis::UseUpNumbers,
    };
    for (std::size_t count = 1 + sim_.Below(4); count > 0; --count) {
      armed_.push_back(sim_.Pick(kKinds));
    }
    StrikeNowAndThen();
    // The moments that matter in a migration are too short to be hit by chance.
    cluster_.OnWrite([self = shared_from_this()](const testing::AppliedWrite& write) {
      if (!internal::IsPrivate(write.path)) return;
      const bool new_phase = internal::NameOf(write.path) == "migration";
      if (!self->sim_.OneIn(new_phase ? 2 : self->odds_at_control_)) return;
      self->After(self->sim_.UpTo(milliseconds(30)), [self] { self->Strike(); });
    });
  }

  void Heal() {
    healed_ = true;
    for (auto& [id, mend] : std::exchange(mends_, {})) mend();
  }

 private:
  using Kind = void (Nemesis::*)(Actor&);

  void After(Duration delay, Task task) {
    cluster_.After(delay, [self = shared_from_this(), task = std::move(task)]() mutable {
      if (!self->healed_) task();
    });
  }

  void StrikeNowAndThen() {
    After(Duration(sim_.Below(interval_.count())), [this] {
      Strike();
      StrikeNowAndThen();
    });
  }

  void Strike() {
    std::vector<Actor*> living;
    for (Actor& actor : sim_.actors()) {
      if (actor.alive) living.push_back(&actor);
    }
    if (living.empty()) return;
    Actor& actor = *sim_.Pick(living);
    // Some faults do harm only together.
    do {
      (this->*sim_.Pick(armed_))(actor);
    } while (actor.alive && sim_.OneIn(3));
  }

  // Runs `mend` after `delay`, or when the faults stop.
  void MendAfter(Duration delay, Task mend) {
    mends_.emplace(++last_mend_, std::move(mend));
    After(delay, [this, id = last_mend_] { mends_.extract(id).mapped()(); });
  }

  Duration Length() { return sim_.UpTo(kSessionTimeout) + (sim_.OneIn(5) ? kLease : Duration()); }

  // Starts a fault of which `victim` can have one at a time. False if it has one.
  bool Begin(const std::string& victim, std::string_view fault, Duration length, Task mend) {
    std::string key = fmt::format("{} {}", victim, fault);
    if (!under_way_.insert(key).second) return false;
    MendAfter(length, [this, key = std::move(key), mend = std::move(mend)]() mutable {
      under_way_.erase(key);
      mend();
    });
    return true;
  }

  Server& AnyServer() { return sim_.OneIn(2) ? sim_.store() : *sim_.Pick(sim_.servers()); }
  Outage AnyOutage() { return sim_.OneIn(2) ? Outage::kSilent : Outage::kReported; }

  void Intercept(Actor& actor, Fault fault, testing::Match match) {
    match.From(actor.client);
    if (sim_.OneIn(2)) match.Writes();
    const testing::InterceptOptions options{.times = 1 + static_cast<int>(sim_.Below(3)),
                                            .skip = static_cast<int>(sim_.Below(6))};
    MendAfter(Length(),
              [caught = cluster_.Intercept(match, fault, options)]() mutable { caught.Release(); });
  }

  void LoseMessages(Actor& actor) {
    static constexpr std::array kLosses = {Fault::kFail, Fault::kLoseRequest, Fault::kLoseReply};
    Intercept(actor, sim_.Pick(kLosses), {});
  }

  void DelayMessages(Actor& actor) {
    const bool request = sim_.OneIn(2);
    actor.straggles |= request;
    Intercept(actor, request ? Fault::kHoldRequest : Fault::kHoldReply, {});
  }

  // No real store both repeats versions, as ZooKeeper does, and lets a session's write land after
  // a later one, as etcd and Oxia do. The versions that a coordinator relies on never repeat.
  void LandLate(Actor& actor) {
    actor.straggles = true;
    const auto is_possible = [this, &actor](const Operation& operation) {
      const Write& write = *operation.write;
      if (actor.job == Job::kCoordinator || internal::IsPrivate(write.path)) return true;
      for (Server* server : sim_.servers()) {
        if (server->name() != operation.server) continue;
        if (server->traits().scope == Scope::kIdentity) return true;
      }
      return !write.if_version && !(write.guard && write.guard->version);
    };
    Intercept(actor, Fault::kLandLate, testing::Match().Writes().Where(is_possible));
  }

  void Partition(Actor& actor) {
    if (!Begin(actor.name(), "cut", Length(), [this, &actor] { cluster_.Heal(actor.client); })) {
      return;
    }
    const Outage outage = AnyOutage();
    actor.straggles |= outage == Outage::kSilent;
    if (sim_.OneIn(2)) return cluster_.Partition(actor.client, outage);
    cluster_.Partition(actor.client, AnyServer(), outage);
  }

  void StopServer(Actor& /*actor*/) {
    Server& server = AnyServer();
    if (!Begin(server.name(), "stop", Length(), [&server] { server.Start(); })) return;
    const Outage outage = AnyOutage();
    for (Actor& actor : sim_.actors()) actor.straggles |= outage == Outage::kSilent;
    server.Stop(outage);
  }

  // Sooner than a server should, so only tokens protect.
  void Expire(Actor& actor) {
    actor.deceived_until = cluster_.Now() + kSessionTimeout;
    actor.straggles = true;
    const testing::ExpireOptions options{.linger = !sim_.OneIn(3), .silent = sim_.OneIn(2)};
    sim_.Note(actor, "is expired early");
    cluster_.ExpireSession(actor.client, AnyServer(), options);
    if (options.linger) SweepLater(actor);
  }

  // The sweep may come between a read of a record that lingers and the write that relies on it.
  void SweepLater(Actor& actor) {
    const Duration delay = Length();
    MendAfter(delay, [this] { cluster_.Sweep(); });
    if (sim_.OneIn(2)) return;
    actor.straggles = true;
    const auto compares = [](const Operation& op) { return op.write->if_version.has_value(); };
    const auto match = testing::Match().From(actor.client).Writes().Where(compares);
    MendAfter(
        delay + sim_.UpTo(kSessionTimeout),
        [held = cluster_.Intercept(match, Fault::kHoldRequest)]() mutable { held.Release(); });
  }

  // A session that times out as it should, but whose records outlast it.
  void Strand(Actor& actor) {
    const Duration length = kLease + milliseconds(1) + sim_.UpTo(kSessionTimeout / 2);
    if (!Begin(actor.name(), "cut", length, [this, &actor] { cluster_.Heal(actor.client); }))
      return;
    cluster_.Partition(actor.client, Outage::kReported);
    After(kLease, [this, &actor] {
      cluster_.ExpireSession(actor.client, {.linger = true, .silent = true});
      SweepLater(actor);
    });
  }

  void Pause(Actor& actor) {
    if (Begin(actor.name(), "pause", Length(), [this, &actor] { cluster_.Resume(actor.client); })) {
      cluster_.Pause(actor.client);
    }
  }

  void Restart(Actor& actor) {
    actor.alive = false;
    if (actor.job != Job::kCoordinator && sim_.OneIn(3)) {
      sim_.Note(actor, "closes its store");
      actor.straggles = true;
      actor.store().Close().Detach();
    } else {
      cluster_.Kill(actor.client);
    }
    MendAfter(sim_.UpTo(kSessionTimeout), [this, &actor] { sim_.Spawn(actor.job, actor.slot); });
  }

  void Muffle(Actor& actor) {
    const auto mend = [this, &actor] { cluster_.RestoreNotifications(actor.client); };
    if (!Begin(actor.name(), "muffle", Length(), mend)) return;
    if (sim_.OneIn(2)) return cluster_.HoldNotifications(actor.client);
    cluster_.DropNotifications(actor.client);
  }

  void Lag(Actor& actor) {
    const auto mend = [this, &actor] { cluster_.LagReads(actor.client, false); };
    if (Begin(actor.name(), "lag", Length(), mend)) cluster_.LagReads(actor.client);
  }

  // The actor reconnects, and so gets the new timeout. It may be cut off again before the server's
  // answer to its next heartbeat.
  void ShortenTimeouts(Actor& actor) {
    Server& server = AnyServer();
    const auto mend = [&server] { server.LimitSessionTimeout(kSessionTimeout); };
    if (Begin(server.name(), "shorten", kLease + Length(), mend)) {
      server.LimitSessionTimeout(kSessionTimeout / (2 + sim_.Below(4)));
    }
    const Duration cut = sim_.UpTo(milliseconds(50));
    if (!Begin(actor.name(), "cut", cut, [this, &actor] { cluster_.Heal(actor.client); })) return;
    cluster_.Partition(actor.client, Outage::kReported);
    if (sim_.OneIn(2)) return;
    After(cut + milliseconds(1) + sim_.UpTo(milliseconds(20)),
          [this, &actor] { Partition(actor); });
  }

  // The actor often needs a new session meanwhile, which has no member record.
  void FillUp(Actor& actor) {
    Server& server = AnyServer();
    const auto mend = [&server] { server.SetRoom(Room::kPlenty); };
    if (!Begin(server.name(), "fill", Length(), mend)) return;
    sim_.Note(server.name() + " is full");
    sim_.RunShort(Shortage::kPassing);
    server.SetRoom(sim_.OneIn(2) ? Room::kNoPuts : Room::kNoSessions);
    if (sim_.OneIn(2)) Restart(actor);
  }

  void UseUpNumbers(Actor& /*actor*/) {
    Server& server = AnyServer();
    const bool may_last = std::ranges::all_of(sim_.workloads(), &Workload::EndsWithoutPuts);
    if (may_last && sim_.OneIn(4)) return UseUpRevisions(server);
    const auto mend = [&server] {
      server.traits().max_sequence = std::numeric_limits<std::int64_t>::max();
    };
    if (!Begin(server.name(), "use up", Length(), mend)) return;
    sim_.Note(server.name() + " is short of sequence numbers");
    sim_.RunShort(Shortage::kPassing);
    server.traits().max_sequence = static_cast<std::int64_t>(sim_.Below(20));
  }

  void UseUpRevisions(Server& server) {
    const bool overflow = sim_.OneIn(2);
    sim_.Note(server.name() + " runs out of revisions");
    sim_.RunShort(overflow ? Shortage::kOverflow : Shortage::kRevisions);
    server.SkipToRevision(overflow ? internal::LastTokenOf(0) - 5
                                   : internal::kRevisionLimit - 1'000'000);
  }

  void Tamper(Actor& /*actor*/) { sim_.Pick(sim_.workloads())->Tamper(); }

  Simulation& sim_;
  testing::Cluster& cluster_;
  const Duration interval_ = milliseconds(100 << sim_.Below(5));
  const std::size_t odds_at_control_ = std::size_t{6} << sim_.Below(3);
  std::vector<Kind> armed_;
  std::map<int, Task> mends_;
  int last_mend_ = 0;
  std::set<std::string> under_way_;
  bool healed_ = false;
};

}  // namespace

std::function<void()> StartFaults(Simulation& sim) {
  const auto nemesis = std::make_shared<Nemesis>(sim);
  nemesis->Start();
  return [nemesis] { nemesis->Heal(); };
}

}  // namespace metastore::simulation
