// A workload whose calls wait for each other.
//
// Once the run is calm, calls wait without a limit. Check cancels one only when the store shows
// that it has nothing to wait for, so a call that has missed a change never ends and fails the run.
#pragma once

#include <fmt/core.h>
#include <metastore/queued_lock.h>

#include <algorithm>
#include <list>
#include <stop_token>

#include "core/async.h"
#include "core/json.h"
#include "tests/sim/simulation.h"

namespace metastore::simulation {

class WaitingWorkload : public Workload {
 public:
  using Workload::Workload;

  bool EndsWithoutPuts() const override { return false; }

  void Check() override {
    for (Wait& wait : waits_) {
      if (wait.actor.alive && !sim_.Busy(wait.actor) && !wait.stop.stop_requested() &&
          wait.is_futile()) {
        wait.stop.request_stop();
      }
    }
  }

 protected:
  // Starts `call` with a limit or without, and cancels it at random or once it `is_futile`.
  template <typename T>
  Future<T> Await(Actor& actor, std::function<Future<T>(WaitOptions, std::stop_token)> call,
                  std::function<bool()> is_futile) {
    const auto wait = waits_.insert(waits_.end(), Wait{actor, std::move(is_futile), {}});
    WaitOptions options;
    if (sim_.Busy(actor) && sim_.OneIn(3)) options.wait = sim_.UpTo(std::chrono::milliseconds(300));
    internal::Timer impatience(*actor.client.loop());
    if (sim_.Busy(actor) && sim_.OneIn(5)) {
      impatience.After(sim_.UpTo(std::chrono::milliseconds(100)),
                       [wait] { wait->stop.request_stop(); });
    }
    Future<T> waiting = call(options, wait->stop.get_token());
    Result<T> result = co_await waiting;
    impatience.Cancel();
    waits_.erase(wait);
    co_return result;
  }

  // Runs `work`, which makes something for others to wait for.
  Future<void> Produce(Actor& actor, Future<void> work) {
    const auto producer = producers_.insert(producers_.end(), &actor);
    const absl::Status status = co_await work;
    producers_.erase(producer);
    co_return status;
  }
  bool Producing() const { return std::ranges::any_of(producers_, &Actor::alive); }

  std::string EphemeralLeftIn(std::string_view root) const {
    for (const std::string& path : sim_.store().Paths(root)) {
      if (sim_.store().Read(path)->stat.ephemeral) return path + " is left, though no one wants it";
    }
    return "";
  }

  // The "generation" of a document in the store; 0 if there is none.
  std::uint64_t StoredCount(std::string_view path) const {
    const std::optional<Record> record = sim_.store().Read(path);
    return record ? *(*internal::Json::Parse(record->value))["generation"].AsInteger() : 0;
  }

 private:
  struct Wait {
    Actor& actor;
    std::function<bool()> is_futile;
    std::stop_source stop;
  };

  std::list<Wait> waits_;
  std::list<const Actor*> producers_;
};

}  // namespace metastore::simulation
