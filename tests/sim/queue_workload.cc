// The workload on a work queue: every client adds items, and takes them.
#include <fmt/core.h>
#include <metastore/work_queue.h>

#include <map>
#include <set>

#include "tests/sim/waiting_workload.h"

namespace metastore::simulation {
namespace {

class WorkQueueWorkload final : public WaitingWorkload {
 public:
  using WaitingWorkload::WaitingWorkload;

  Future<void> Work(Actor& actor) override {
    const WorkQueue queue(actor.store(), "/queue");
    std::vector<Future<void>> tasks;
    tasks.push_back(Produce(actor, KeepAdding(actor, queue)));
    for (int count = sim_.OneIn(3) ? 2 : 1; count > 0; --count) {
      tasks.push_back(KeepTaking(actor, queue));
    }
    co_return co_await internal::AllOf(std::move(tasks));
  }

  void Check() override {
    WaitingWorkload::Check();
    std::set<std::string_view> claimed;
    for (const auto& [actor, item] : claims_) {
      if (!item->ValidToken() || sim_.cluster().Now() < actor->deceived_until) continue;
      if (!claimed.insert(item->id()).second) sim_.Fail(item->value() + " has two valid claims");
    }
  }

  std::string Unsettled() override {
    for (const auto& [value, item] : items_) {
      if (item.added && !item.worked_on) return value + " was lost";
    }
    return EphemeralLeftIn("/queue");
  }

 private:
  struct Item {
    bool added = false;
    bool worked_on = false;
    // When a Done first succeeded.
    Time done = Time::max();
  };

  Future<void> KeepAdding(Actor& actor, WorkQueue queue) {
    while (sim_.Busy(actor)) {
      const std::string value = fmt::format("{}#{}", actor.name(), items_.size());
      Item& item = items_[value];
      const auto id = co_await queue.Add(value);
      item.added = sim_.Succeeded(actor, "add " + value, id.status());
      for (int i = 0; i < lull_; ++i) (void)co_await sim_.Think(actor);
    }
    co_return absl::OkStatus();
  }

  Future<void> KeepTaking(Actor& actor, WorkQueue queue) {
    const std::function<bool()> is_drained = [this] {
      return !Producing() && sim_.store().Children("/queue/items").empty();
    };
    const std::function take = [&](WaitOptions options, std::stop_token cancel) {
      return queue.Take(options, std::move(cancel));
    };
    while (sim_.Busy(actor) || (actor.alive && !is_drained())) {
      const Time began = sim_.cluster().Now();
      Future<std::optional<WorkItem>> taking = Await(actor, take, is_drained);
      const auto taken = co_await taking;
      if (sim_.Succeeded(actor, "take", taken.status(), {Error::kCancelled}) && *taken) {
        (void)co_await WorkOn(actor, **taken, began);
      } else {
        (void)co_await sim_.Think(actor);
      }
    }
    co_return absl::OkStatus();
  }

  Future<void> WorkOn(Actor& actor, const WorkItem& claim, Time taken) {
    Item& item = items_.at(claim.value());
    if (item.done < taken) sim_.Fail(claim.value() + " was taken after it was done");
    const auto held = claims_.insert(claims_.end(), std::pair(&actor, &claim));
    if (sim_.Busy(actor)) (void)co_await sim_.Think(actor);
    if (!sim_.faulty() && !claim.ValidToken()) sim_.Fail("a claim was lost without any fault");
    if (!sim_.OneIn(5)) {
      item.worked_on = true;
      const absl::Status status = co_await claim.Done();
      if (sim_.Succeeded(actor, "finish " + claim.value(), status, {Error::kLockLost})) {
        item.done = std::min(item.done, sim_.cluster().Now());
      }
    }
    claims_.erase(held);
    co_return absl::OkStatus();
  }

  const int lull_ = 1 + static_cast<int>(sim_.Below(4));
  std::map<std::string, Item> items_;  // by value
  std::list<std::pair<const Actor*, const WorkItem*>> claims_;
};

}  // namespace

std::unique_ptr<Workload> WorkQueues(Simulation& sim) {
  return std::make_unique<WorkQueueWorkload>(sim);
}

}  // namespace metastore::simulation
