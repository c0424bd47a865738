// Workloads on persistent records: registers, sequences, counters and configuration.
#include <fmt/core.h>
#include <metastore/cache.h>
#include <metastore/config.h>
#include <metastore/counter.h>
#include <metastore/table_view.h>

#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "tests/sim/simulation.h"

namespace metastore::simulation {
namespace {

using testing::AppliedWrite;

// Empty for a record that is absent. No workload writes an empty value.
std::string ValueOf(const std::optional<Record>& record) { return record ? record->value : ""; }

// Opens something that may take several tries, and keeps it by the actor's name. Null if the run
// has no more use for the actor.
template <typename T>
Future<const T*> Keep(Simulation& sim, Actor& actor, std::map<std::string, T>& kept,
                      std::function<Future<T>()> open) {
  while (sim.Busy(actor)) {
    Result<T> opened = co_await open();
    if (sim.Succeeded(actor, "open", opened.status())) {
      co_return &kept.emplace(actor.name(), *std::move(opened)).first->second;
    }
    (void)co_await sim.Think(actor);
  }
  co_return nullptr;
}

// Puts, compare-and-sets, deletes and reads, direct and through caches and views. Every value is
// unique, and each answer is checked against the history that the servers really had.
class RegisterWorkload final : public Workload {
 public:
  using Workload::Workload;

  bool Employs(Job job) const override { return job != Job::kCoordinator; }

  Future<void> Work(Actor& actor) override {
    const std::function open_cache = [&] { return Cache<std::string>::Open(actor.store(), kRoot); };
    const std::function open_view = [&] { return View::Open(actor.store(), kRoot); };
    const Cache<std::string>* cache = nullptr;
    if (sim_.OneIn(2)) {
      const auto opened = co_await Keep(sim_, actor, caches_, open_cache);
      cache = *opened;
    }
    if (sim_.OneIn(3)) (void)co_await Keep(sim_, actor, views_, open_view);

    // Two at once, so that reads go on while a write waits for a migration.
    Future<void> writing = KeepWriting(actor);
    while (sim_.Busy(actor)) {
      Register& target = sim_.Pick(registers_);
      (void)co_await Read(actor, target, sim_.OneIn(2) ? cache : nullptr);
      CheckView(actor, target);
      (void)co_await sim_.Think(actor);
    }
    co_return co_await writing;
  }

  void OnWrite(const AppliedWrite& write) override {
    const auto target = std::ranges::find(registers_, write.path, &Register::path);
    if (target == registers_.end()) return;
    const std::string value = ValueOf(write.record);
    if (!value.empty()) {
      Put& put = puts_[value];
      if (put.refused) sim_.Fail(fmt::format("{} was applied after its put had failed", value));
      if (std::exchange(put.applied, true)) sim_.Fail(value + " was applied twice");
      if (put.expects && !Meets(*target, *put.expects)) {
        sim_.Fail(fmt::format("{} replaced a record other than the one it expected", value));
      }
    }
    target->history.push_back({value, write.client});
  }

  // A write that no one has been told of may be left behind.
  void OnCommit(const Actor& /*coordinator*/) override {
    scope_before_ = std::exchange(scope_, sim_.store().traits().scope);
    for (Register& target : registers_) {
      const std::string copy = ValueOf(sim_.store().Read(target.path));
      std::vector<State>& history = target.history;
      const std::optional<std::size_t> copied = Find(target, copy);
      if (!copied || *copied < target.completed) {
        return sim_.Fail(fmt::format("the migration lost a write: {} is '{}', not '{}'",
                                     target.path, copy, history[target.completed].value));
      }
      for (std::size_t i = *copied + 1; i < history.size(); ++i) history[i].left_behind = true;
      if (history.back().value != copy) history.push_back({copy, ""});
    }
  }

  std::string Unsettled() override {
    for (const Register& target : registers_) {
      const std::string& truth = target.history.back().value;
      const auto differs = [&](const std::string& name, const auto& entry) {
        return sim_.FindActor(name)->alive && (entry ? entry->value : "") != truth;
      };
      for (const auto& [name, cache] : caches_) {
        const auto cached = cache.GetIfCached(target.path);
        if (cached && differs(name, *cached)) return name + " caches an old " + target.path;
      }
      for (const auto& [name, view] : views_) {
        if (differs(name, view.Get(target.path))) return name + " views an old " + target.path;
      }
    }
    return "";
  }

 private:
  using View = TableView<std::string>;
  static constexpr const char* kRoot = "/registers";

  struct State {
    std::string value;
    std::string writer;
    bool left_behind = false;
  };

  // Numbers are places in `history`.
  struct Register {
    explicit Register(std::string_view name) : path(fmt::format("{}/{}", kRoot, name)) {}

    std::string path;
    std::vector<State> history = std::vector<State>(1);
    // The last write that was acknowledged, to anyone and to each actor.
    std::size_t completed = 0;
    std::map<std::string, std::size_t> completed_by;
    std::map<std::string, std::size_t> viewed_by;
  };

  struct Put {
    std::optional<std::string> expects;
    bool applied = false;
    bool refused = false;
  };

  // The last place at which the register had `value`.
  static std::optional<std::size_t> Find(const Register& target, const std::string& value) {
    for (std::size_t i = target.history.size(); i-- > 0;) {
      if (target.history[i].value == value) return i;
    }
    return std::nullopt;
  }

  // Versions of the session scope start again with each record, and a migration carries them on.
  bool Meets(const Register& target, const std::string& expected) const {
    if (target.history.back().value == expected) return true;
    const bool repeats = scope_ == Scope::kSession || scope_before_ == Scope::kSession;
    return repeats && !expected.empty() && Find(target, "") > Find(target, expected);
  }

  Future<void> Read(Actor& actor, Register& target, const Cache<std::string>* cache) {
    const ReadOptions options{.fresh = sim_.OneIn(2)};
    const std::size_t floor = options.fresh ? target.completed : target.completed_by[actor.name()];
    absl::Status status;
    std::string value;
    if (cache != nullptr) {
      const auto entry = co_await cache->Get(target.path, options);
      status = entry.status();
      if (entry.ok() && *entry) value = (*entry)->value;
    } else {
      const auto record = co_await actor.store().Get(target.path, options);
      status = record.status();
      if (record.ok()) value = ValueOf(*record);
    }
    const std::string call =
        fmt::format("{} {}read of {} gives '{}'", options.fresh ? "fresh" : "plain",
                    cache != nullptr ? "cached " : "", target.path, value);
    if (sim_.Succeeded(actor, call, status) && !(Find(target, value) >= floor)) {
      sim_.Fail(fmt::format("{}'s {}, though '{}' was acknowledged before", actor.name(), call,
                            target.history[floor].value));
    }
    co_return absl::OkStatus();
  }

  void CheckView(const Actor& actor, Register& target) {
    const auto view = views_.find(actor.name());
    const View::Entry entry = view == views_.end() ? nullptr : view->second.Get(target.path);
    if (!entry) return;
    std::size_t& viewed = target.viewed_by[actor.name()];
    const std::optional<std::size_t> place = Find(target, entry->value);
    if (!(place >= viewed)) {
      return sim_.Fail(fmt::format("{}'s view went back to {}", actor.name(), entry->value));
    }
    viewed = *place;
  }

  Future<void> KeepWriting(Actor& actor) {
    while (actor.job == Job::kWriter && sim_.Busy(actor)) {
      Register& target = sim_.Pick(registers_);
      const std::size_t choice = sim_.Below(5);
      Future<void> writing = choice == 0   ? Delete(actor, target)
                             : choice <= 2 ? CompareAndSet(actor, target)
                                           : Write(actor, target, PutOptions(), std::nullopt);
      (void)co_await writing;
      (void)co_await sim_.Think(actor);
    }
    co_return absl::OkStatus();
  }

  Future<void> CompareAndSet(Actor& actor, Register& target) {
    const int migrations = sim_.migrations();
    const auto record = co_await actor.store().Get(target.path, {.fresh = true});
    if (!sim_.Succeeded(actor, "get " + target.path, record.status())) co_return record.status();
    (void)co_await sim_.Think(actor);
    PutOptions options{.if_absent = !*record};
    if (*record) options.if_version = (*record)->stat.version;
    const std::string seen = ValueOf(*record);
    const absl::Status status = co_await Write(actor, target, options, seen);

    const State& last = target.history.back();
    const bool unchanged = *record && last.value == seen && !last.writer.empty();
    const bool carried_over = sim_.migrations() <= migrations + 1 && !sim_.history().raised;
    if (ErrorOf(status) == Error::kBadVersion && unchanged && carried_over) {
      sim_.Fail(fmt::format("{} is still {}, yet its version was refused", target.path, seen));
    }
    co_return status;
  }

  Future<void> Write(Actor& actor, Register& target, PutOptions options,
                     std::optional<std::string> expects) {
    const std::string value = fmt::format("{}#{}", actor.name(), puts_.size());
    Put& put = puts_[value];
    put.expects = std::move(expects);
    const std::size_t start = target.history.size();
    const auto written = co_await actor.store().Put(target.path, value, options);
    const std::string call = fmt::format("put {} = {}", target.path, value);
    if (sim_.Succeeded(actor, call, written.status(), {Error::kBadVersion})) {
      Acknowledge(actor, target, value, start);
    } else if (ErrorOf(written) != Error::kOutcomeUnknown) {
      put.refused = true;
      if (put.applied) sim_.Fail(call + " was applied, and failed: " + MessageOf(written.status()));
    }
    co_return written.status();
  }

  Future<void> Delete(Actor& actor, Register& target) {
    const std::size_t start = target.history.size();
    const absl::Status status = co_await actor.store().Delete(target.path);
    if (sim_.Succeeded(actor, "delete " + target.path, status, {Error::kNotFound})) {
      Acknowledge(actor, target, "", start);
    }
    co_return status;
  }

  void Acknowledge(const Actor& actor, Register& target, const std::string& value,
                   std::size_t start) {
    for (std::size_t i = start; i < target.history.size(); ++i) {
      const State& state = target.history[i];
      if (state.value != value || state.writer != actor.name() || state.left_behind) continue;
      target.completed = std::max(target.completed, i);
      target.completed_by[actor.name()] = i;
      return;
    }
    sim_.Fail(fmt::format("{}'s write of '{}' to {} was acknowledged, and is lost", actor.name(),
                          value, target.path));
  }

  std::array<Register, 3> registers_ = {Register("x"), Register("y"), Register("deep/z")};
  Scope scope_ = sim_.store().traits().scope;
  Scope scope_before_ = scope_;
  std::map<std::string, Put> puts_;
  std::map<std::string, Cache<std::string>> caches_;
  std::map<std::string, View> views_;
};

// Sequential puts. Most records are deleted again, so that only the counter remembers them.
class SequenceWorkload final : public Workload {
 public:
  using Workload::Workload;

  Future<void> Work(Actor& actor) override {
    while (sim_.Busy(actor)) {
      (void)co_await Append(actor);
      (void)co_await sim_.Think(actor);
    }
    co_return absl::OkStatus();
  }

  std::string Unsettled() override {
    for (const std::string& path : kept_) {
      if (!sim_.store().Read(path)) sim_.Fail(path + " was acknowledged, and is lost");
    }
    for (const std::string& path : deleted_) {
      if (sim_.store().Read(path)) sim_.Fail(path + " was deleted, and is back");
    }
    return "";
  }

 private:
  Future<void> Append(Actor& actor) {
    // The numbers have ten digits, so the paths sort as they do.
    const std::string floor = given_.empty() ? "" : *given_.rbegin();
    const PutOptions options{.ephemeral = sim_.OneIn(4), .sequential = true};
    const auto written = co_await actor.store().Put("/sequence/n-", actor.name(), options);
    if (!sim_.Succeeded(actor, "sequential put", written.status())) co_return written.status();
    const std::string& path = written->path;
    if (!given_.insert(path).second || path <= floor) {
      sim_.Fail(fmt::format("{} was given out after {}", path, floor));
    }
    if (sim_.OneIn(4)) {
      if (!options.ephemeral) kept_.push_back(path);
      co_return absl::OkStatus();
    }
    (void)co_await sim_.Think(actor);
    const absl::Status status = co_await actor.store().Delete(path);
    if (options.ephemeral) co_return status;
    if (sim_.Succeeded(actor, "delete " + path, status)) deleted_.push_back(path);
    co_return status;
  }

  std::set<std::string> given_;
  std::vector<std::string> kept_;
  std::vector<std::string> deleted_;
};

// Unique ids from a Counter, and a total that is raised by read-modify-write.
class CounterWorkload final : public Workload {
 public:
  using Workload::Workload;

  Future<void> Work(Actor& actor) override {
    const std::function open_counter = [&] {
      return Counter::Open(actor.store(), "/ids", {.block_size = block_size_});
    };
    const std::function open_cache = [&] {
      return Cache<std::string>::Open(actor.store(), kTotal);
    };
    const auto counter = co_await Keep(sim_, actor, counters_, open_counter);
    const auto cache = co_await Keep(sim_, actor, caches_, open_cache);
    for (std::int64_t last = 0; sim_.Busy(actor);) {
      Future<void> step = sim_.OneIn(2) ? TakeId(actor, **counter, last) : Raise(actor, **cache);
      (void)co_await step;
      (void)co_await sim_.Think(actor);
    }
    co_return absl::OkStatus();
  }

  std::string Unsettled() override {
    const int total = std::stoi("0" + ValueOf(sim_.store().Read(kTotal)));
    if (total < raised_ || total > raised_ + in_doubt_) {
      sim_.Fail(fmt::format("{} increments succeeded and {} may have, but the total is {}", raised_,
                            in_doubt_, total));
    }
    return "";
  }

 private:
  static constexpr const char* kTotal = "/total";

  static absl::StatusOr<std::string> Increment(const std::string* total) {
    return std::to_string(total == nullptr ? 1 : std::stoi(*total) + 1);
  }

  Future<void> TakeId(Actor& actor, const Counter& counter, std::int64_t& last) {
    if (block_size_ == 1 && !ids_.empty()) last = *ids_.rbegin();
    const auto id = co_await counter.Next();
    if (!sim_.Succeeded(actor, "next id", id.status())) co_return id.status();
    if (!ids_.insert(*id).second || *id <= last) {
      sim_.Fail(fmt::format("the id {} repeats, or comes after {}", *id, last));
    }
    last = *id;
    co_return absl::OkStatus();
  }

  Future<void> Raise(Actor& actor, const Cache<std::string>& cache) {
    ++in_doubt_;
    auto updating = cache.Update(kTotal, Increment);
    const auto updated = co_await updating;
    if (sim_.Succeeded(actor, "increment", updated.status())) ++raised_;
    if (ErrorOf(updated) != Error::kOutcomeUnknown) --in_doubt_;
    co_return updated.status();
  }

  const std::int64_t block_size_ = 1 + static_cast<std::int64_t>(sim_.Below(3));
  std::map<std::string, Counter> counters_;
  std::map<std::string, Cache<std::string>> caches_;
  std::set<std::int64_t> ids_;
  int raised_ = 0;
  int in_doubt_ = 0;
};

// Each actor counts upwards in a setting of its own, so no setting may ever fall.
class ConfigWorkload final : public Workload {
 public:
  using Workload::Workload;

  bool Employs(Job job) const override { return job != Job::kCoordinator; }

  Future<void> Work(Actor& actor) override {
    const std::function open = [&] { return DynamicConfig::Open(actor.store(), "/config"); };
    const auto opened = co_await Keep(sim_, actor, configs_, open);
    if (*opened == nullptr) co_return absl::OkStatus();
    const DynamicConfig& config = **opened;
    subscriptions_.push_back(config.OnChange(
        [this, &actor, seen = Settings()](const ConfigSnapshot& now, const auto&) mutable {
          ExpectAtLeast(actor, now.values, std::exchange(seen, now.values), "went back");
        }));

    for (int count = 1; sim_.Busy(actor); ++count) {
      if (actor.job == Job::kWriter && sim_.OneIn(2)) {
        const std::string value = fmt::format("{:06}", count);
        const absl::Status set = co_await config.Set(actor.name(), value);
        if (sim_.Succeeded(actor, "set " + value, set)) {
          acknowledged_[actor.name()] = value;
          if (config.Get(actor.name()) != value)
            sim_.Fail(actor.name() + " misses its own setting");
        }
      } else if (sim_.OneIn(2)) {
        const Settings before = acknowledged_;
        const absl::Status refreshed = co_await config.Refresh();
        if (sim_.Succeeded(actor, "refresh", refreshed)) {
          ExpectAtLeast(actor, config.Snapshot()->values, before, "is behind after a refresh");
        }
      }
      (void)co_await sim_.Think(actor);
    }
    co_return absl::OkStatus();
  }

  std::string Unsettled() override {
    std::optional<Settings> agreed;
    for (const auto& [name, config] : configs_) {
      if (!sim_.FindActor(name)->alive) continue;
      const Settings values = config.Snapshot()->values;
      if (!agreed) agreed = values;
      if (values != *agreed || !Behind(values, acknowledged_).empty()) {
        return name + "'s configuration is behind";
      }
    }
    return "";
  }

 private:
  // A key whose value is below that in `floor`.
  static std::string Behind(const Settings& values, const Settings& floor) {
    for (const auto& [key, least] : floor) {
      const auto found = values.find(key);
      if (found == values.end() || found->second < least) return key;
    }
    return "";
  }

  void ExpectAtLeast(const Actor& actor, const Settings& values, const Settings& floor,
                     std::string_view problem) {
    const std::string key = Behind(values, floor);
    if (!key.empty())
      sim_.Fail(fmt::format("on {}, the setting {} {}", actor.name(), key, problem));
  }

  std::map<std::string, DynamicConfig> configs_;
  std::vector<Subscription> subscriptions_;
  Settings acknowledged_;
};

}  // namespace

std::unique_ptr<Workload> Registers(Simulation& sim) {
  return std::make_unique<RegisterWorkload>(sim);
}

std::unique_ptr<Workload> Sequences(Simulation& sim) {
  return std::make_unique<SequenceWorkload>(sim);
}

std::unique_ptr<Workload> Counters(Simulation& sim) {
  return std::make_unique<CounterWorkload>(sim);
}

std::unique_ptr<Workload> Configuration(Simulation& sim) {
  return std::make_unique<ConfigWorkload>(sim);
}

}  // namespace metastore::simulation
