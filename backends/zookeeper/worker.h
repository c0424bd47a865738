#pragma once

#include <metastore/error.h>
#include <metastore/executor.h>

#include <absl/status/statusor.h>

#include <deque>
#include <memory>
#include <mutex>
#include <utility>

namespace metastore::internal::zk {

// Runs a session's blocking calls off its loop, one at a time and in order. It has a thread only
// while it has work, so a KDC that hangs costs one thread, however often the session tries again.
class Worker : public std::enable_shared_from_this<Worker> {
 public:
  explicit Worker(const std::shared_ptr<EventLoop>& loop) : loop_(loop) {}

  // Calls `job`, which gives a StatusOr, and then calls `then` with that on the loop. Each is left
  // out if `wanted` has expired by its turn. Without a thread, or once the process is exiting,
  // `job` is not called and `then` gets kUnavailable.
  template <typename Job, typename Then>
  void Run(std::weak_ptr<void> wanted, Job job, Then then) {
    Enqueue([loop = loop_, wanted = std::move(wanted), job = std::move(job),
             then = std::move(then)](const absl::Status& shortage) mutable {
      if (wanted.expired()) return;
      auto result = shortage.ok() ? job() : shortage;
      const auto target = loop.lock();
      if (!target) return;
      target->Post([wanted, then = std::move(then), result = std::move(result)]() mutable {
        if (!wanted.expired()) then(std::move(result));
      });
    });
  }

  // Lets go of `object` off the loop, after the jobs that are queued.
  void Release(std::shared_ptr<void> object) {
    Enqueue([object = std::move(object)](const absl::Status& /*shortage*/) {});
  }

 private:
  // It gets an error if it may not run its job, and must then not block.
  using Entry = absl::AnyInvocable<void(const absl::Status& shortage)>;

  void Enqueue(Entry entry);
  void Drain(const absl::Status& shortage);

  const std::weak_ptr<EventLoop> loop_;
  std::mutex mutex_;
  std::deque<Entry> queue_;  // under mutex_
  bool draining_ = false;    // under mutex_
};

}  // namespace metastore::internal::zk
