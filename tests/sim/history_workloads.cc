// Workloads on a store's history: raises of its tokens, and restores that take it back.
#include <fmt/core.h>
#include <metastore/cache.h>
#include <metastore/counter.h>
#include <metastore/table_view.h>
#include <metastore/tokens.h>

#include <array>
#include <map>

#include "tests/sim/simulation.h"

namespace metastore::simulation {
namespace {

using std::chrono::milliseconds;

// Clients raise the tokens now and then, and at the end if a restore has yet to be repaired. The
// workloads on locks check what a raise promises.
class RaiseWorkload final : public Workload {
 public:
  using Workload::Workload;

  Future<void> Work(Actor& actor) override {
    while (sim_.Busy(actor)) {
      (void)co_await sim_.Sleep(actor, milliseconds(20 + sim_.Below(2000)));
      if (sim_.Busy(actor)) (void)co_await Raise(actor);
    }
    while (actor.alive && sim_.history().needs_raise) {
      (void)co_await Raise(actor);
      (void)co_await sim_.Sleep(actor, milliseconds(100));
    }
    co_return absl::OkStatus();
  }

 private:
  Future<void> Raise(Actor& actor) {
    History& history = sim_.history();
    const int restores = history.restores;
    const Token above = history.ceiling;
    history.raised = true;
    sim_.Note(actor, fmt::format("starts to raise tokens above {}", above));
    const auto epoch = co_await RaiseTokens(actor.store(), above);
    const bool ok = sim_.Succeeded(actor, "raise", epoch.status(),
                                   {Error::kMigrationFailed, Error::kSessionLost});
    if (ok && restores == history.restores) {
      history.floor = std::max(history.floor, above);
      history.needs_raise = false;
    }
    co_return absl::OkStatus();
  }
};

// Backs the store up, and restores or wipes it, under clients that write, view, cache and count.
class RestoreWorkload final : public Workload {
 public:
  using Workload::Workload;

  bool Employs(Job job) const override { return job != Job::kCoordinator; }

  Future<void> Work(Actor& actor) override {
    Copies& copies = copies_[actor.name()];
    while (sim_.Busy(actor)) {
      (void)co_await Act(actor, copies);
      (void)co_await sim_.Think(actor);
      if (!sim_.Busy(actor) || !sim_.OneIn(odds_)) continue;
      if (sim_.OneIn(2)) {
        sim_.store().Backup();
      } else {
        sim_.Restore();
      }
    }
    co_return absl::OkStatus();
  }

  std::string Unsettled() override {
    for (const char* path : kPaths) {
      const std::optional<Record> truth = sim_.store().Read(path);
      const auto differs = [&](const auto& entry) {
        return (entry ? entry->value : "") != (truth ? truth->value : "");
      };
      for (const auto& [name, copies] : copies_) {
        if (!sim_.FindActor(name)->alive) continue;
        if (copies.view && differs(copies.view->Get(path))) return name + " views an old " + path;
        const auto cached = copies.cache ? copies.cache->GetIfCached(path) : std::nullopt;
        if (cached && differs(*cached)) return name + " caches an old " + path;
      }
    }
    return "";
  }

 private:
  static constexpr const char* kRoot = "/restored";
  static constexpr std::array kPaths = {"/restored/x", "/restored/y"};

  struct Copies {
    std::optional<TableView<std::string>> view;
    std::optional<Cache<std::string>> cache;
    std::optional<Counter> counter;
    std::int64_t last_id = 0;
  };

  Future<void> Act(Actor& actor, Copies& copies) {
    const Store& store = actor.store();
    if (!copies.view) {
      auto view = co_await TableView<std::string>::Open(store, kRoot);
      if (sim_.Succeeded(actor, "open a view", view.status())) copies.view = *std::move(view);
    }
    if (!copies.cache) {
      auto cache = co_await Cache<std::string>::Open(store, kRoot);
      if (!sim_.Succeeded(actor, "open a cache", cache.status())) co_return cache.status();
      copies.cache = *std::move(cache);
    }
    const char* path = sim_.Pick(kPaths);
    const auto cached = co_await copies.cache->Get(path);
    sim_.Succeeded(actor, "cached read", cached.status());
    if (actor.job != Job::kWriter) co_return absl::OkStatus();

    const std::string value = fmt::format("{}#{}", actor.name(), ++puts_);
    const auto written = co_await store.Put(path, value);
    sim_.Succeeded(actor, "put " + value, written.status());
    co_return co_await TakeId(actor, copies);
  }

  Future<void> TakeId(Actor& actor, Copies& copies) {
    if (!copies.counter) {
      auto counter = co_await Counter::Open(actor.store(), "/ids", {.block_size = 2});
      if (!sim_.Succeeded(actor, "open a counter", counter.status())) co_return counter.status();
      copies.counter = *std::move(counter);
    }
    const auto id = co_await copies.counter->Next();
    if (!sim_.Succeeded(actor, "next id", id.status())) co_return id.status();
    if (*id <= std::exchange(copies.last_id, *id)) {
      sim_.Fail(fmt::format("{}'s counter went back to {}", actor.name(), *id));
    }
    co_return absl::OkStatus();
  }

  const std::size_t odds_ = std::size_t{8} << sim_.Below(3);
  std::map<std::string, Copies> copies_;
  int puts_ = 0;
};

}  // namespace

std::unique_ptr<Workload> Raises(Simulation& sim) { return std::make_unique<RaiseWorkload>(sim); }

std::unique_ptr<Workload> Restores(Simulation& sim) {
  return std::make_unique<RestoreWorkload>(sim);
}

}  // namespace metastore::simulation
