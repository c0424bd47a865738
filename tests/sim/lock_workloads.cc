// Workloads on ephemeral records: every kind of lock, elections and the service registry.
#include <fmt/core.h>
#include <metastore/election.h>
#include <metastore/queued_lock.h>
#include <metastore/reentrant_mutex.h>
#include <metastore/registry.h>
#include <metastore/resource_lock.h>

#include <algorithm>
#include <list>
#include <map>
#include <set>

#include "tests/sim/simulation.h"

namespace metastore::simulation {
namespace {

using std::chrono::milliseconds;
using testing::AppliedWrite;

std::vector<std::string> Ephemerals(const testing::Server& server, std::string_view root) {
  std::vector<std::string> paths = server.Paths(root);
  std::erase_if(paths, [&](const std::string& path) { return !server.Read(path)->stat.ephemeral; });
  return paths;
}

// Gives the name of the record's owner; empty if there was no record.
std::string DeleteAnEphemeral(Simulation& sim, std::string_view root) {
  const std::vector<std::string> paths = Ephemerals(sim.store(), root);
  if (paths.empty()) return "";
  const std::string& path = sim.Pick(paths);
  std::string owner = sim.store().OwnerOf(path);
  sim.Note("an outsider deletes " + path);
  sim.store().Delete(path).IgnoreError();
  return owner;
}

// What every kind of lock promises, for the contenders at one path.
class LockWorkload : public Workload {
 public:
  LockWorkload(Simulation& sim, std::string path) : Workload(sim), path_(std::move(path)) {}

  Future<void> Work(Actor& actor) override {
    std::vector<Future<void>> callers;
    for (int count = sim_.OneIn(3) ? 2 : 1; count > 0; --count) callers.push_back(Persist(actor));
    for (Future<void>& caller : callers) {
      const absl::Status status = co_await caller;
      if (!status.ok()) co_return status;
    }
    co_return absl::OkStatus();
  }

  void Tamper() override {
    const std::string owner = DeleteAnEphemeral(sim_, path_);
    Displace(owner);
  }

  void Check() override {
    const Party* exclusive = nullptr;
    int holders = 0;
    for (Party& party : parties_) {
      if (!party.valid_token) continue;
      const std::optional<Token> token = party.valid_token();
      if (!sim_.faulty() && !party.undermined && party.token != 0 && token != party.token) {
        sim_.Fail(party.name + " lost its lock or its token without any fault");
      }
      if (!token) continue;
      if (*token != party.token) OnGrant(party, *token);
      if (IsExcused(party)) continue;
      if (!OwnsARecord(party.actor)) sim_.Fail(party.name + " has a valid token and no record");
      ++holders;
      if (party.kind == ContenderKind::kExclusive) exclusive = &party;
    }
    if (exclusive != nullptr && holders > 1) {
      sim_.Fail(fmt::format("{} shares {} with another holder", exclusive->name, path_));
    } else if (permits_ != 0 && holders > permits_) {
      sim_.Fail(fmt::format("{} has {} holders and {} permits", path_, holders, permits_));
    }
  }

  void OnWrite(const AppliedWrite& write) override {
    if (write.path.starts_with(path_)) owners_.reset();
    if (write.path == path_) FollowOwner(write);
    if (!write.record) return;
    const std::string& value = write.record->value;
    if (write.path == guarded_path_) {
      const auto [token, party] = guarded_writes_.at(value);
      if (token < std::exchange(last_guarded_, token) && !party->undermined) {
        sim_.Fail(fmt::format("{} was not fenced, though a later holder had written", value));
      }
      // Only where versions repeat can a guard take a successor's record for the writer's own.
      const bool exact = !party->undermined || sim_.store().traits().scope == Scope::kIdentity;
      if (exact && token < last_grant_.first && party != last_grant_.second) {
        sim_.Fail(fmt::format("{} was not fenced, though the lock had a later holder", value));
      }
    } else if (write.path == path_) {
      for (const Party& party : departed_) {
        if (party.name != value || !party.released || party.actor.straggles) continue;
        sim_.Fail(party.name + " wrote its record after it was released");
      }
    }
  }

  void OnCommit(const Actor& /*coordinator*/) override {
    owners_.reset();
    owner_ = sim_.store().OwnerOf(path_);
  }

  // A client that starts now cannot know what tokens there were, until a raise.
  void OnRestore() override {
    for (Party& party : parties_) party.undermined = party.met_restore = true;
    owners_.reset();
    owner_.clear();
    exclusive_tokens_.clear();
    highest_ = highest_exclusive_ = last_guarded_ = 0;
    last_grant_ = {};
  }

  std::string Unsettled() override {
    const std::vector<std::string> left = Ephemerals(sim_.store(), path_);
    return left.empty() ? "" : left.front() + " is left, though no one wants the lock";
  }

 protected:
  // One call for the lock, from its start to its release.
  struct Party {
    Actor& actor;
    std::string name;
    ContenderKind kind = ContenderKind::kExclusive;
    // Set while it has a handle.
    std::function<std::optional<Token>()> valid_token = nullptr;
    Token token = 0;
    // By a takeover or an outside delete, which it learns of only afterwards.
    bool undermined = false;
    bool released = false;
    bool met_restore = false;
    // As it began: the highest token of its own store, and the one that a raise had passed.
    Token own_floor = 0;
    Token raised_floor = 0;
  };

  virtual Future<void> Contend(Party& party) = 0;

  // The record of this actor is gone or may be, and it has yet to hear.
  void Displace(const std::string& actor) {
    displaced_.insert(actor);
    for (Party& party : parties_) party.undermined |= party.actor.name() == actor;
    for (Party& party : departed_)
      party.undermined |= party.actor.name() == actor && !party.released;
  }

  // Uses a LockHandle or a Candidate for a while.
  template <typename Handle>
  Future<void> Use(Party& party, const Handle& handle) {
    party.valid_token = [&handle] { return handle.ValidToken(); };
    for (std::size_t turns = sim_.OneIn(4) ? 20 : sim_.Below(3); turns > 0; --turns) {
      if (!sim_.Busy(party.actor)) break;
      (void)co_await sim_.Think(party.actor);
      const std::optional<Token> token = handle.ValidToken();
      if (!token || party.kind != ContenderKind::kExclusive || !sim_.OneIn(2)) continue;
      const std::string value = fmt::format("{}'s write {}", party.name, guarded_writes_.size());
      guarded_writes_.emplace(value, std::pair(*token, &party));
      const auto written = co_await handle.Put(guarded_path_, value);
      sim_.Succeeded(party.actor, "guarded put", written.status(), {Error::kFenced});
    }
    co_return absl::OkStatus();
  }

  // Once the faults stop, a suspended lock must be held again or lost.
  Future<void> HoldAndRelease(Party& party, const LockHandle& lock) {
    (void)co_await Use(party, lock);
    while (party.actor.alive && !sim_.Busy(party.actor) && lock.state() == LockState::kSuspended &&
           sim_.shortage() < Shortage::kRevisions) {
      (void)co_await sim_.Sleep(party.actor, milliseconds(50));
    }
    party.valid_token = nullptr;
    sim_.Note(party.actor, "releases " + party.name);
    if (sim_.OneIn(4)) co_return absl::OkStatus();  // by its destructor
    const absl::Status status = co_await lock.Release();
    party.released = sim_.Succeeded(party.actor, "release", status) && party.actor.alive;
    co_return absl::OkStatus();
  }

  std::optional<Duration> AnyTimeout() {
    if (!sim_.faulty() || !sim_.OneIn(4)) return std::nullopt;
    return sim_.UpTo(milliseconds(100));
  }

  // Now and then, one that is requested soon.
  std::stop_token AnyCancellation(const Actor& actor) {
    if (!sim_.OneIn(6)) return {};
    const std::stop_source cancel;
    EventLoop& loop = *actor.client.loop();
    loop.PostAt(loop.Now() + sim_.UpTo(milliseconds(200)), [cancel] { cancel.request_stop(); });
    return cancel.get_token();
  }

  const std::string path_;
  std::list<Party> parties_;
  int permits_ = 0;

 private:
  Future<void> Persist(Actor& actor) {
    while (sim_.Busy(actor)) {
      std::string name = fmt::format("{}#{}", actor.name(), parties_.size() + departed_.size());
      const auto party = parties_.insert(parties_.end(), Party{actor, std::move(name)});
      party->own_floor = highest_of_[actor.name()];
      party->raised_floor = sim_.history().floor;
      const absl::Status status = co_await Contend(*party);
      if (!status.ok()) co_return status;
      departed_.splice(departed_.end(), parties_, party);
      (void)co_await sim_.Think(actor);
    }
    co_return absl::OkStatus();
  }

  // Where versions repeat, a write that a displaced holder has sent can hit a later record.
  void FollowOwner(const AppliedWrite& write) {
    const std::string previous = std::exchange(owner_, write.record ? write.client : "");
    if (write.record || write.client == previous) return;
    if (sim_.store().traits().scope == Scope::kSession && displaced_.erase(write.client) != 0) {
      Displace(previous);
    }
  }

  // Whether it may hold the lock in its own eyes only.
  bool IsExcused(const Party& party) const {
    return party.undermined || sim_.cluster().Now() < party.actor.deceived_until;
  }

  bool OwnsARecord(const Actor& actor) {
    if (!owners_) {
      owners_ = Ephemerals(sim_.store(), path_);
      for (std::string& path : *owners_) path = sim_.store().OwnerOf(path);
    }
    return std::ranges::count(*owners_, actor.name()) != 0;
  }

  void OnGrant(Party& party, Token token) {
    sim_.Note(fmt::format("{} holds {} ({}) with {}", party.name, path_, Name(party.kind), token));
    const bool exclusive = party.kind == ContenderKind::kExclusive;
    if (token < std::exchange(party.token, token)) sim_.Fail(party.name + "'s token went back");
    if (token <= party.own_floor) {
      sim_.Fail(
          fmt::format("{} got {} after its store had {}", party.name, token, party.own_floor));
    }
    Token& own = highest_of_[party.actor.name()];
    own = std::max(own, token);
    if (party.met_restore) return;
    // One whose record has gone already is granted in its own eyes only, and deposes no one.
    if (!party.undermined && token > last_grant_.first) last_grant_ = {token, &party};
    if (exclusive && !exclusive_tokens_.emplace(token, party.name).second) {
      sim_.Fail(fmt::format("{} has the token of {}", party.name, exclusive_tokens_[token]));
    }
    // It may have been granted before a successor that was quicker to hear.
    if (IsExcused(party)) return;
    const Token floor = std::max(party.raised_floor, exclusive ? highest_ : highest_exclusive_);
    if (token <= floor) {
      sim_.Fail(fmt::format("{} was granted the token {} after {}", party.name, token, floor));
    }
    highest_ = std::max(highest_, token);
    if (exclusive) highest_exclusive_ = token;
  }

  const std::string guarded_path_ = "/guarded" + path_;
  std::list<Party> departed_;
  std::string owner_;
  std::set<std::string> displaced_;
  // Of the lock's records. It is worked out again after each change.
  std::optional<std::vector<std::string>> owners_;
  std::map<Token, std::string> exclusive_tokens_;
  std::map<std::string, Token> highest_of_;  // by actor
  Token highest_ = 0;
  Token highest_exclusive_ = 0;
  // By value.
  std::map<std::string, std::pair<Token, const Party*>> guarded_writes_;
  Token last_guarded_ = 0;
  std::pair<Token, const Party*> last_grant_;
};

class ResourceLockWorkload final : public LockWorkload {
 public:
  explicit ResourceLockWorkload(Simulation& sim) : LockWorkload(sim, "/locks/resource") {}

  // A store knows of its own takeovers at once, so nothing excuses two holders within one.
  void Check() override {
    LockWorkload::Check();
    std::vector<const Actor*> holders;
    for (const Party& party : parties_) {
      if (!party.valid_token || !party.valid_token()) continue;
      if (std::ranges::count(holders, &party.actor) != 0) {
        sim_.Fail(fmt::format("{} has two valid handles for {}", party.actor.name(), path_));
      }
      holders.push_back(&party.actor);
    }
  }

 private:
  Future<void> Contend(Party& party) override {
    AcquireOptions options{.takeover = with_takeovers_ && sim_.OneIn(5), .timeout = AnyTimeout()};
    std::stop_token cancel;
    if (!options.takeover && sim_.OneIn(3)) {
      options.wait = sim_.OneIn(2) ? Duration::max() : sim_.UpTo(kSessionTimeout);
      cancel = AnyCancellation(party.actor);
      if (!cancel.stop_possible()) cancel = CancellationIfRuined(party.actor);
    }
    party.undermined = takeovers_ > 0;
    if (options.takeover) {
      ++takeovers_;
      const bool undermined = party.undermined;
      for (const Actor& other : sim_.actors()) Displace(other.name());
      // A write of the handle that it displaces may come from its own store.
      party.undermined = undermined || sim_.store().traits().scope == Scope::kSession;
    }
    sim_.Note(party.actor, (options.takeover ? "takes over as " : "acquires as ") + party.name);
    const TakeoverRule anyone = [](auto) { return true; };
    auto acquiring =
        LockManager(party.actor.store()).Acquire(path_, party.name, options, anyone, cancel);
    auto lock = co_await acquiring;
    // One that was given up may yet land.
    if (options.takeover && lock.ok()) --takeovers_;
    if (!sim_.Succeeded(party.actor, "acquire", lock.status(),
                        {Error::kLockBusy, Error::kCancelled})) {
      co_return absl::OkStatus();
    }
    if (sim_.OneIn(4)) lock->UpdateValue(party.name + " anew").Detach();
    co_return co_await HoldAndRelease(party, *lock);
  }

  // In a store that has used up its revisions, a record may never be released. This ends the wait
  // for one, well after the last fault.
  std::stop_token CancellationIfRuined(const Actor& actor) {
    const std::stop_source cancel;
    EventLoop& loop = *actor.client.loop();
    loop.PostAt(loop.Now() + 5 * kSessionTimeout, [cancel, &sim = sim_] {
      if (sim.shortage() >= Shortage::kRevisions) cancel.request_stop();
    });
    return cancel.get_token();
  }

  const bool with_takeovers_ = sim_.OneIn(4);
  int takeovers_ = 0;
};

// A mutex, a read-write lock or a semaphore.
class QueuedLockWorkload final : public LockWorkload {
 public:
  explicit QueuedLockWorkload(Simulation& sim) : LockWorkload(sim, "/locks/queued") {
    if (sim_.OneIn(4)) permits_ = 1 + static_cast<int>(sim_.Below(2));
  }

 private:
  Future<void> Contend(Party& party) override {
    WaitOptions options{.timeout = AnyTimeout()};
    if (sim_.OneIn(3)) options.wait = sim_.OneIn(3) ? Duration() : sim_.UpTo(kSessionTimeout);
    const std::stop_token cancel = AnyCancellation(party.actor);
    sim_.Note(party.actor, "queues as " + party.name);
    if (permits_ == 0 && sim_.OneIn(4)) co_return co_await Reenter(party, options, cancel);
    Future<LockHandle> queuing = Queue(party, options, cancel);
    auto lock = co_await queuing;
    if (!sim_.Succeeded(party.actor, "lock", lock.status(),
                        {Error::kLockBusy, Error::kCancelled})) {
      co_return absl::OkStatus();
    }
    co_return co_await HoldAndRelease(party, *lock);
  }

  // Two calls of one owner, together or one after the other. The lock must outlast the first hold.
  Future<void> Reenter(Party& party, WaitOptions options, std::stop_token cancel) {
    const ReentrantMutex mutex(party.actor.store(), path_);
    const LockOwner owner;
    Future<ReentrantHold> first = mutex.Lock(owner, options, cancel);
    std::optional<Future<ReentrantHold>> second;
    if (sim_.OneIn(2)) second = mutex.Lock(owner, options);
    auto outer = co_await first;
    if (!second) second = mutex.Lock(owner, options);
    Future<ReentrantHold>& locking = *second;
    auto inner = co_await locking;
    sim_.Succeeded(party.actor, "lock", outer.status(), {Error::kLockBusy, Error::kCancelled});
    if (!sim_.Succeeded(party.actor, "lock again", inner.status(),
                        {Error::kLockBusy, Error::kLockLost})) {
      co_return absl::OkStatus();
    }
    if (outer.ok() && party.actor.alive) {
      if (&outer->lock() != &inner->lock()) sim_.Fail(party.name + " has two grants");
      (void)co_await outer->Release();
      if (inner->holds() != 1) sim_.Fail(party.name + " miscounts its holds");
    }
    co_return co_await HoldAndRelease(party, inner->lock());
  }

  Future<LockHandle> Queue(Party& party, WaitOptions options, const std::stop_token& cancel) {
    const Store& store = party.actor.store();
    if (permits_ != 0) {
      party.kind = ContenderKind::kPermit;
      return Semaphore(store, path_, permits_).Acquire(options, cancel);
    }
    if (!with_readers_ || sim_.OneIn(2)) return Mutex(store, path_).Lock(options, cancel);
    party.kind = ContenderKind::kShared;
    return ReadWriteLock(store, path_).LockShared(options, cancel);
  }

  const bool with_readers_ = sim_.OneIn(2);
};

class ElectionWorkload final : public LockWorkload {
 public:
  explicit ElectionWorkload(Simulation& sim) : LockWorkload(sim, "/locks/leader") {}

  bool EndsWithoutPuts() const override { return false; }

 private:
  Future<void> Contend(Party& party) override {
    sim_.Note(party.actor, "stands as " + party.name);
    auto standing = Election(party.actor.store(), path_).Stand(party.name);
    const auto candidate = co_await standing;
    if (!sim_.Succeeded(party.actor, "stand", candidate.status())) co_return absl::OkStatus();
    party.valid_token = [&candidate] { return candidate->ValidToken(); };
    // Every leader resigns in time, so every candidate must be elected in time.
    if (sim_.OneIn(2)) (void)co_await candidate->Elected();
    (void)co_await Use(party, *candidate);
    party.valid_token = nullptr;
    sim_.Note(party.actor, "resigns as " + party.name);
    const absl::Status status = co_await candidate->Resign();
    party.released = sim_.Succeeded(party.actor, "resign", status) && party.actor.alive;
    co_return absl::OkStatus();
  }
};

// Instances register, flip to read-only and back, leave, and take their ids over after a restart.
class RegistryWorkload final : public Workload {
 public:
  using Workload::Workload;

  Future<void> Work(Actor& actor) override {
    const ServiceRegistry registry(actor.store(), kRoot);
    Instance& instance = instances_[actor.name()];
    while (sim_.Busy(actor)) {
      (void)co_await Act(actor, registry, instance);
      (void)co_await sim_.Think(actor);
      (void)co_await sim_.Think(actor);
    }
    co_return absl::OkStatus();
  }

  void Tamper() override { DeleteAnEphemeral(sim_, kRoot); }
  bool EndsWithoutPuts() const override { return false; }

  std::string Unsettled() override {
    std::map<std::string, Service> expected;
    for (const auto& [name, instance] : instances_) {
      const Actor& actor = *sim_.FindActor(name);
      if (!actor.alive || !instance.registration || instance.expired) continue;
      if (!instance.registration->listed()) return name + " is not listed";
      expected[actor.slot] = {"address", instance.registration->read_only()};
    }
    const std::size_t records = Ephemerals(sim_.store(), kRoot).size();
    if (records != expected.size()) {
      return fmt::format("{} instances have {} records", expected.size(), records);
    }
    for (const auto& [name, instance] : instances_) {
      if (!sim_.FindActor(name)->alive || !instance.view) continue;
      if (instance.view->Services() != expected) return name + " sees other instances";
    }
    return "";
  }

 private:
  static constexpr const char* kRoot = "/available";

  struct Instance {
    std::optional<ServiceView> view;
    std::optional<Registration> registration;
    Subscription on_expired;
    bool expired = false;
  };

  Future<void> Act(Actor& actor, const ServiceRegistry& registry, Instance& instance) {
    if (!instance.view) {
      auto view = co_await registry.Watch();
      if (sim_.Succeeded(actor, "watch", view.status())) instance.view = *std::move(view);
    } else if (!instance.registration) {
      (void)co_await Register(actor, registry, instance);
    } else if (instance.expired || sim_.OneIn(8)) {
      const absl::Status status = co_await instance.registration->Unregister();
      sim_.Succeeded(actor, "unregister", status);
      instance.on_expired.Cancel();
      instance.registration.reset();
    } else if (sim_.OneIn(2)) {
      const bool read_only = !instance.registration->read_only();
      const absl::Status status = co_await instance.registration->SetReadOnly(read_only);
      sim_.Succeeded(actor, read_only ? "become read-only" : "become writable", status,
                     {Error::kLockBusy, Error::kLockLost});
    }
    co_return absl::OkStatus();
  }

  Future<void> Register(Actor& actor, const ServiceRegistry& registry, Instance& instance) {
    const RegisterOptions options{.read_only = sim_.OneIn(3)};
    auto registration = co_await registry.Register(actor.slot, "address", options);
    // The delayed put of an earlier run can take the id meanwhile.
    const bool rerun = std::ranges::count(sim_.actors(), actor.slot, &Actor::slot) > 1;
    if (rerun && ErrorOf(registration) == Error::kLockBusy) co_return absl::OkStatus();
    if (!sim_.Succeeded(actor, "register", registration.status())) co_return absl::OkStatus();
    instance.expired = false;
    instance.registration = *std::move(registration);
    instance.on_expired =
        instance.registration->OnExpired([this, &actor, &instance](const absl::Status& cause) {
          instance.expired = true;
          // Only another run of the same instance wants its id.
          if (std::ranges::count(sim_.actors(), actor.slot, &Actor::slot) > 1) return;
          sim_.Fail(fmt::format("{}'s registration expired: {}", actor.name(), MessageOf(cause)));
        });
    co_return absl::OkStatus();
  }

  std::map<std::string, Instance> instances_;
};

}  // namespace

std::unique_ptr<Workload> ResourceLocks(Simulation& sim) {
  return std::make_unique<ResourceLockWorkload>(sim);
}

std::unique_ptr<Workload> QueuedLocks(Simulation& sim) {
  return std::make_unique<QueuedLockWorkload>(sim);
}

std::unique_ptr<Workload> Elections(Simulation& sim) {
  return std::make_unique<ElectionWorkload>(sim);
}

std::unique_ptr<Workload> Registry(Simulation& sim) {
  return std::make_unique<RegistryWorkload>(sim);
}

}  // namespace metastore::simulation
