#include "backends/zookeeper/worker.h"

#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <vector>

#include "core/fork.h"
#include "core/resources.h"

namespace metastore::internal::zk {
namespace {

// Kerberos's library tears itself down at the end of `exit`, and aborts if a thread is still inside
// it. A short program often exits while its side connection logs in, so `exit` waits for the jobs
// that are running, and no more are started. One that takes longer than this is asleep, waiting
// for the network.
constexpr std::chrono::seconds kLongestExitDelay(1);

class RunningJobs {
 public:
  // Never destroyed, since a store may outlive main. A child of fork() starts with a new one.
  static RunningJobs& OfThisProcess() {
    static auto& mutex = *new ForkSafeMutex;
    static RunningJobs* jobs = nullptr;
    const std::lock_guard lock(mutex);
    if (jobs == nullptr) std::atexit([] { OfThisProcess().Await(); });
    if (jobs == nullptr || jobs->process_.inherited()) jobs = new RunningJobs;
    return *jobs;
  }

  // False once the process is exiting. Otherwise End must follow.
  bool Begin() {
    const std::lock_guard lock(mutex_);
    if (!exiting_) ++count_;
    return !exiting_;
  }
  void End() {
    const std::lock_guard lock(mutex_);
    --count_;
    changed_.notify_all();
  }
  // Keeps a job that was not begun for good, since its destructor may call Kerberos too.
  void Abandon(absl::AnyInvocable<void(const absl::Status&)> job) {
    const std::lock_guard lock(mutex_);
    abandoned_.push_back(std::move(job));
  }

 private:
  void Await() {
    std::unique_lock lock(mutex_);
    exiting_ = true;
    changed_.wait_for(lock, kLongestExitDelay, [this] { return count_ == 0; });
  }

  ProcessBound process_;
  std::mutex mutex_;
  std::condition_variable changed_;
  int count_ = 0;
  bool exiting_ = false;
  std::vector<absl::AnyInvocable<void(const absl::Status&)>> abandoned_;
};

}  // namespace

void Worker::Enqueue(Entry entry) {
  // The exit handler must be in place before a thread exists, or that thread could be too late.
  RunningJobs::OfThisProcess();
  {
    const std::lock_guard lock(mutex_);
    queue_.push_back(std::move(entry));
    if (std::exchange(draining_, true)) return;
  }
  auto thread = StartThread([self = shared_from_this()] { self->Drain(absl::OkStatus()); });
  if (thread.ok()) return thread->detach();
  Drain(MakeError(Error::kUnavailable, MessageOf(thread.status())));
}

void Worker::Drain(const absl::Status& shortage) {
  RunningJobs& running = RunningJobs::OfThisProcess();
  while (true) {
    std::unique_lock lock(mutex_);
    draining_ = !queue_.empty();
    if (!draining_) return;
    Entry entry = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    if (running.Begin()) {
      entry(shortage);
      entry = nullptr;
      running.End();
    } else {
      entry(MakeError(Error::kUnavailable, "the process is exiting"));
      running.Abandon(std::move(entry));
    }
  }
}

}  // namespace metastore::internal::zk
