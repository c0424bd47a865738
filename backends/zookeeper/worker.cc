#include "backends/zookeeper/worker.h"

#include <chrono>
#include <condition_variable>
#include <cstdlib>

#include "core/fork.h"
#include "core/resources.h"

namespace metastore::internal::zk {
namespace {

// Kerberos's library tears itself down at the end of `exit`, and aborts if a thread is still inside
// it. A short program often exits while its side connection logs in, so `exit` waits for the jobs
// that are running. One that takes longer than this is asleep, waiting for the network.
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

  void Add(int count) {
    const std::lock_guard lock(mutex_);
    count_ += count;
    changed_.notify_all();
  }

 private:
  void Await() {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, kLongestExitDelay, [this] { return count_ == 0; });
  }

  ProcessBound process_;
  std::mutex mutex_;
  std::condition_variable changed_;
  int count_ = 0;
};

}  // namespace

void Worker::Enqueue(Entry entry) {
  {
    const std::lock_guard lock(mutex_);
    queue_.push_back(std::move(entry));
    if (std::exchange(draining_, true)) return;
  }
  RunningJobs& running = RunningJobs::OfThisProcess();
  running.Add(1);
  auto thread = StartThread([self = shared_from_this(), &running] {
    self->Drain(absl::OkStatus());
    running.Add(-1);
  });
  if (thread.ok()) return thread->detach();
  running.Add(-1);
  Drain(MakeError(Error::kUnavailable, MessageOf(thread.status())));
}

void Worker::Drain(const absl::Status& shortage) {
  while (true) {
    std::unique_lock lock(mutex_);
    draining_ = !queue_.empty();
    if (!draining_) return;
    Entry entry = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    entry(shortage);
  }
}

}  // namespace metastore::internal::zk
