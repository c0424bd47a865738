// The workloads on both kinds of barrier.
#include <fmt/core.h>
#include <metastore/barrier.h>

#include <map>
#include <set>

#include "core/path.h"
#include "core/text.h"
#include "tests/sim/waiting_workload.h"

namespace metastore::simulation {
namespace {

using std::chrono::milliseconds;
using testing::AppliedWrite;

class BarrierWorkload final : public WaitingWorkload {
 public:
  using WaitingWorkload::WaitingWorkload;

  bool Employs(Job job) const override { return job != Job::kCoordinator; }

  Future<void> Work(Actor& actor) override {
    const Barrier barrier(actor.store(), "/barrier");
    std::vector<Future<void>> tasks;
    if (actor.job == Job::kWriter) tasks.push_back(Produce(actor, KeepMoving(actor, barrier)));
    tasks.push_back(KeepWaiting(actor, barrier));
    co_return co_await internal::AllOf(std::move(tasks));
  }

  void OnWrite(const AppliedWrite& write) override {
    if (write.path != kGate) return;
    if (StoredCount(kGate) != ++count_) sim_.Fail("the barrier's count did not rise by one");
  }

  void OnCommit(const Actor& /*coordinator*/) override { count_ = StoredCount(kGate); }

 private:
  static constexpr std::string_view kGate = "/barrier/gate";
  static constexpr Duration kFirstLook = milliseconds(100);

  // Whether it has been closed, or open, at some time since its count was `then`.
  bool HasBeen(bool closed, std::uint64_t then) const {
    return (then % 2 == 1) == closed || count_ != then;
  }

  // It is mostly closed, and so is often closed again before a waiter sees it open.
  Future<void> KeepMoving(Actor& actor, Barrier barrier) {
    for (bool close = true; sim_.Busy(actor); close = !close) {
      const std::uint64_t before = count_;
      Future<void> moving = close ? barrier.Close() : barrier.Open();
      const absl::Status status = co_await moving;
      if (sim_.Succeeded(actor, close ? "close" : "open", status) && !HasBeen(close, before)) {
        sim_.Fail("the barrier did not move");
      }
      for (int i = 0; close && i < 4; ++i) (void)co_await sim_.Think(actor);
    }
    co_return absl::OkStatus();
  }

  Future<void> KeepWaiting(Actor& actor, Barrier barrier) {
    // By kFirstLook a call has read the count or has failed. It must pass any opening after that.
    std::optional<std::uint64_t> latest_read;
    internal::Timer first_look(*actor.client.loop());
    const std::function<bool()> stays_closed = [&] {
      return !Producing() && latest_read && !HasBeen(/*closed=*/false, *latest_read);
    };
    const std::function wait = [&](WaitOptions options, std::stop_token cancel) {
      options.timeout = kFirstLook;
      return barrier.Wait(options, std::move(cancel));
    };
    while (sim_.Busy(actor)) {
      const std::uint64_t before = count_;
      latest_read.reset();
      Future<void> waiting = Await(actor, wait, stays_closed);
      // In two steps, since the process may be paused before the call has started.
      first_look.After(kFirstLook,
                       [&] { first_look.After(2 * kFirstLook, [&] { latest_read = count_; }); });
      const absl::Status status = co_await waiting;
      first_look.Cancel();
      if (sim_.Succeeded(actor, "wait", status, {Error::kTimeout, Error::kCancelled}) &&
          !HasBeen(/*closed=*/false, before)) {
        sim_.Fail(actor.name() + " passed a barrier that stayed closed");
      }
      (void)co_await sim_.Think(actor);
    }
    co_return absl::OkStatus();
  }

  std::uint64_t count_ = 0;
};

class DoubleBarrierWorkload final : public WaitingWorkload {
 public:
  using WaitingWorkload::WaitingWorkload;

  Future<void> Work(Actor& actor) override {
    std::vector<Future<void>> members;
    for (int count = sim_.OneIn(3) ? 2 : 1; count > 0; --count) members.push_back(TakePart(actor));
    co_return co_await internal::AllOf(std::move(members));
  }

  void OnWrite(const AppliedWrite& write) override {
    if (internal::ParentOf(write.path) == kMembers && write.record) {
      std::string_view name = internal::NameOf(write.path);
      const auto round = *internal::ParseNumber<std::uint64_t>(internal::TakeUntil(name, '-'));
      joined_[round].insert(write.record->value);
      rounds_[write.record->value] = std::max(rounds_[write.record->value], round);
    } else if (write.path == kPhase) {
      if (StoredCount(kPhase) != ++count_) sim_.Fail("the barrier's count did not rise by one");
      if (count_ % 2 == 1 && std::ssize(joined_[count_ / 2]) < parties_) {
        sim_.Fail("a round started with too few members");
      }
      if (count_ % 2 == 0 && !emptied_.contains(count_ / 2 - 1)) {
        sim_.Fail("a round ended before its members had left");
      }
    }
    NoteIfEmpty();
  }

  void OnCommit(const Actor& /*coordinator*/) override {
    count_ = StoredCount(kPhase);
    NoteIfEmpty();
  }

  std::string Unsettled() override { return EphemeralLeftIn(kMembers); }

 private:
  static constexpr std::string_view kPhase = "/double-barrier/phase";
  static constexpr std::string_view kMembers = "/double-barrier/members";

  std::ptrdiff_t Present() const {
    const std::string prefix = fmt::format("{}-", count_ / 2);
    return std::ranges::count_if(sim_.store().Children(kMembers),
                                 [&](const std::string& name) { return name.starts_with(prefix); });
  }

  void NoteIfEmpty() {
    if (count_ % 2 == 1 && Present() == 0) emptied_.insert(count_ / 2);
  }

  Future<void> TakePart(Actor& actor) {
    const DoubleBarrier barrier(actor.store(), "/double-barrier", parties_);
    std::string name;
    const std::function<bool()> lacks_members = [&] {
      return rounds_.contains(name) && count_ == 2 * rounds_[name] && Present() < parties_;
    };
    const std::function enter = [&](WaitOptions options, std::stop_token cancel) {
      return barrier.Enter(name, options, std::move(cancel));
    };
    while (sim_.Busy(actor)) {
      name = fmt::format("{}#{}", actor.name(), ++entries_);
      Future<BarrierPass> entering = Await(actor, enter, lacks_members);
      const Result<BarrierPass> pass = co_await entering;
      if (sim_.Succeeded(actor, "enter as " + name, pass.status(), kWaitEnds)) {
        if (count_ <= 2 * rounds_.at(name)) sim_.Fail(name + " entered before its round started");
        (void)co_await sim_.Think(actor);
        if (!sim_.OneIn(6)) (void)co_await Leave(actor, name, *pass);
      } else {
        (void)co_await sim_.Think(actor);
      }
    }
    co_return absl::OkStatus();
  }

  Future<void> Leave(Actor& actor, const std::string& name, const BarrierPass& pass) {
    const std::function leave = [&](WaitOptions options, std::stop_token cancel) {
      return pass.Leave(options, std::move(cancel));
    };
    Future<void> leaving = Await(actor, leave, [] { return false; });
    const absl::Status status = co_await leaving;
    if (sim_.Succeeded(actor, "leave as " + name, status, kWaitEnds) &&
        count_ <= 2 * rounds_.at(name) + 1) {
      sim_.Fail(name + " left before its round ended");
    }
    co_return absl::OkStatus();
  }

  static constexpr std::initializer_list<Error> kWaitEnds = {Error::kTimeout, Error::kCancelled};

  const int parties_ = sim_.OneIn(3) ? 3 : 2;
  std::uint64_t count_ = 0;
  int entries_ = 0;
  // By member, the latest round that it joined; by round, all who ever joined it.
  std::map<std::string, std::uint64_t> rounds_;
  std::map<std::uint64_t, std::set<std::string>> joined_;
  // The rounds that have been without members at some time since they started.
  std::set<std::uint64_t> emptied_;
};

}  // namespace

std::unique_ptr<Workload> Barriers(Simulation& sim) {
  return std::make_unique<BarrierWorkload>(sim);
}

std::unique_ptr<Workload> DoubleBarriers(Simulation& sim) {
  return std::make_unique<DoubleBarrierWorkload>(sim);
}

}  // namespace metastore::simulation
