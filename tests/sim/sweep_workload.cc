// Mutexes on many paths that fall idle, beside users' own values and sequences at those paths.
#include <fmt/core.h>
#include <metastore/queued_lock.h>

#include <set>

#include "core/path.h"
#include "locks/lock_scheduler.h"
#include "locks/queue_sweeper.h"
#include "tests/sim/simulation.h"

namespace metastore::simulation {
namespace {

class SweepWorkload final : public Workload {
 public:
  using Workload::Workload;

  Future<void> Work(Actor& actor) override {
    while (sim_.Busy(actor)) {
      const std::string path = fmt::format("/swept/{}/job{}", sim_.Below(3), sim_.Below(3));
      (void)co_await Visit(actor, path);
      if (sim_.OneIn(3)) SweepNow(actor);
      (void)co_await sim_.Think(actor);
    }
    co_return absl::OkStatus();
  }

  void OnWrite(const testing::AppliedWrite& write) override {
    if (!write.path.starts_with("/swept")) return;
    if (!write.record) {
      if (used_.contains(write.path)) sim_.Fail(write.path + " was swept, though a user used it");
    } else if (write.record->value == kValue) {
      used_.insert(write.path);
    } else if (write.record->value == kItem) {
      used_.emplace(internal::ParentOf(write.path));
    }
  }

  void OnRestore() override { used_.clear(); }

  // A fault, a move or a raise may make a path stay.
  std::string Unsettled() override {
    if (sim_.faulty() || sim_.migrations() > 0 || sim_.history().raised ||
        !sim_.store().traits().sequence_guards) {
      return "";
    }
    for (const std::string& path : sim_.store().Paths("/swept")) {
      const auto needs_it = [&](const std::string& used) { return internal::IsWithin(used, path); };
      if (std::ranges::none_of(used_, needs_it)) return path + " has not been swept";
    }
    return "";
  }

 private:
  static constexpr const char* kValue = "a user's value";
  static constexpr const char* kItem = "a user's item";

  // The faults stop before a store would sweep by itself.
  static void SweepNow(const Actor& actor) {
    internal::StoreCore& core = *internal::StoreAccess::CoreOf(actor.store());
    if (!core.closed()) internal::LockScheduler::Of(core)->sweeper().SweepAll().Detach();
  }

  Future<void> Visit(Actor& actor, std::string path) {
    if (sim_.OneIn(12)) {
      const auto written = co_await actor.store().Put(path, kValue);
      sim_.Succeeded(actor, "put", written.status());
    } else if (sim_.OneIn(12)) {
      Future<Written> putting = actor.store().Put(path + "/item", kItem, {.sequential = true});
      const auto item = co_await putting;
      if (sim_.Succeeded(actor, "draw", item.status()))
        (void)co_await actor.store().Delete(item->path);
    } else {
      Future<LockHandle> locking = Mutex(actor.store(), path).Lock();
      const auto lock = co_await locking;
      if (sim_.Succeeded(actor, "lock", lock.status())) (void)co_await lock->Release();
    }
    co_return absl::OkStatus();
  }

  // Paths that have been given a value, or below which a user has drawn a number.
  std::set<std::string> used_;
};

}  // namespace

std::unique_ptr<Workload> SweptLocks(Simulation& sim) {
  return std::make_unique<SweepWorkload>(sim);
}

}  // namespace metastore::simulation
