#pragma once

#include <cstdint>
#include <functional>
#include <map>

#include "core/async.h"

namespace metastore::internal {

// Callers that wait for a reconciler's round, each until its own deadline. Belongs to the loop.
class RoundWaiters {
 public:
  using Mark = std::uint64_t;

  // `overdue` makes the error for one whose deadline passes.
  RoundWaiters(EventLoop& loop, std::function<absl::Status()> overdue)
      : loop_(loop), overdue_(std::move(overdue)) {}

  Future<void> Add(Time deadline) {
    Waiter& waiter = waiting_.try_emplace(++last_, loop_).first->second;
    waiter.timer.At(deadline, [this, mark = last_] {
      waiting_.extract(mark).mapped().promise.Set(overdue_());
    });
    return waiter.promise.future();
  }
  // Stands for those who wait now. A round answers only those who came before it began.
  Mark mark() const { return last_; }
  bool empty() const { return waiting_.empty(); }
  void Complete(const absl::Status& status, Mark mark = UINT64_MAX) {
    while (!waiting_.empty() && waiting_.begin()->first <= mark) {
      waiting_.extract(waiting_.begin()).mapped().promise.Set(status);
    }
  }

 private:
  struct Waiter {
    explicit Waiter(EventLoop& loop) : timer(loop) {}
    Promise<void> promise;
    Timer timer;
  };

  EventLoop& loop_;
  std::function<absl::Status()> overdue_;
  std::map<Mark, Waiter> waiting_;
  Mark last_ = 0;
};

}  // namespace metastore::internal
