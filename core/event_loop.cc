// The event loop that runs on a real thread and the real clock.
#include <metastore/executor.h>
#include <poll.h>
#include <pthread.h>
#include <sys/eventfd.h>
#include <sys/random.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <ctime>
#include <map>
#include <mutex>
#include <system_error>
#include <thread>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "core/async.h"
#include "core/check.h"
#include "core/fork.h"
#include "core/resources.h"

namespace metastore {
namespace {

// poll's timeout stands still while the machine is suspended, so look at the clock this often.
constexpr Duration kLongestSleep = std::chrono::seconds(1);

class ThreadLoop final : public internal::OwnLoop, public internal::ProcessBound {
 public:
  ThreadLoop() : wakeup_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
    if (wakeup_ < 0) throw std::system_error(errno, std::generic_category(), "eventfd");
    absl::StatusOr<std::thread> thread = internal::StartThread([this] { Main(); });
    if (!thread.ok()) {
      close(wakeup_);
      throw std::system_error(EAGAIN, std::generic_category(), "pthread_create");
    }
    thread_ = *std::move(thread);
  }
  ~ThreadLoop() override { close(wakeup_); }

  // In place of delete. Tasks that are already posted still run.
  void Retire() {
    if (inherited()) return;
    const bool join = internal::MayBlock() && running_here != this;
    if (!join) thread_.detach();
    {
      const std::lock_guard lock(mutex_);
      fate_ = join ? Fate::kJoined : Fate::kDetached;
      Wake();
    }
    if (!join) return;
    thread_.join();
    delete this;
  }

  void Post(Task task) override {
    if (inherited()) {
      std::ignore = std::make_unique<Task>(std::move(task)).release();  // frozen: see fork.h
      return;
    }
    if (running_here == this && Current() == this) {
      ready_.push_back(std::move(task));
      return;
    }
    bool asleep = false;
    {
      const std::lock_guard lock(mutex_);
      inbox_.push_back(std::move(task));
      asleep = std::exchange(asleep_, false);
    }
    if (asleep) Wake();
  }

  Time Now() const override {
    timespec now{};
    clock_gettime(CLOCK_BOOTTIME, &now);
    return Time(std::chrono::seconds(now.tv_sec) + Duration(now.tv_nsec));
  }

  TimerId PostAt(Time when, Task task) override {
    const TimerId id = ++last_timer_;
    timers_.emplace(std::pair(when, id), std::move(task));
    due_.emplace(id, when);
    return id;
  }

  void Cancel(TimerId timer) override {
    // Extracted, since destroying the task may cancel other timers.
    if (const auto due = due_.extract(timer)) timers_.extract({due.mapped(), timer});
  }

  std::uint64_t Random() override {
    if (entropy_.empty()) {
      entropy_.resize(32);
      if (getentropy(entropy_.data(), entropy_.size() * sizeof(std::uint64_t)) != 0) {
        throw std::system_error(errno, std::generic_category(), "getentropy");
      }
    }
    const std::uint64_t number = entropy_.back();
    entropy_.pop_back();
    return number;
  }

  void WatchDescriptor(int fd, int events, absl::AnyInvocable<void(int)> ready) override {
    descriptors_[fd] = std::make_shared<Descriptor>(Descriptor{events, std::move(ready)});
  }
  void ForgetDescriptor(int fd) override { descriptors_.extract(fd); }

 private:
  enum class Fate { kRunning, kJoined, kDetached };
  struct Descriptor {
    int events;
    absl::AnyInvocable<void(int)> ready;
  };

  void Wake() const { eventfd_write(wakeup_, 1); }

  // For a task that has forked and returns in the child. To go on would repeat the parent's tasks,
  // and take its wake-ups.
  void EndIfForked() const {
    if (inherited()) pthread_exit(nullptr);
  }

  void Main() {
    pthread_setname_np(pthread_self(), "metastore");
    running_here = this;
    const Scope scope(this);
    Fate fate = Fate::kRunning;
    while (true) {
      RunTimers();
      RunReady();
      bool idle = false;
      {
        const std::lock_guard lock(mutex_);
        fate = fate_;
        idle = asleep_ = inbox_.empty() && ready_.empty();
      }
      if (idle && fate != Fate::kRunning) break;
      Poll(idle);
    }
    // Destroying a task may cancel a timer, so the containers must be whole meanwhile.
    while (!timers_.empty()) Cancel(timers_.begin()->first.second);
    while (!descriptors_.empty()) ForgetDescriptor(descriptors_.begin()->first);
    if (fate == Fate::kDetached) delete this;
  }

  void RunTimers() {
    const Time now = Now();
    const TimerId newest = last_timer_;
    while (!timers_.empty()) {
      const auto [when, id] = timers_.begin()->first;
      if (when > now || id > newest) return;
      due_.erase(id);
      timers_.extract(timers_.begin()).mapped()();
      EndIfForked();
    }
  }

  // Follows a chain of continuations for a few rounds without the cost of a poll between them.
  void RunReady() {
    for (int round = 0; round < 8; ++round) {
      {
        const std::lock_guard lock(mutex_);
        asleep_ = false;
        running_.swap(inbox_);
      }
      for (Task& task : running_) ready_.push_back(std::move(task));
      running_.clear();
      if (ready_.empty()) return;
      running_.swap(ready_);
      for (Task& task : running_) {
        std::exchange(task, nullptr)();
        EndIfForked();
      }
      running_.clear();
    }
  }

  void Poll(bool idle) {
    if (!idle && descriptors_.empty()) return;
    Duration wait = idle ? kLongestSleep : Duration::zero();
    if (!timers_.empty()) {
      wait = std::clamp(timers_.begin()->first.first - Now(), Duration::zero(), wait);
    }
    polled_.assign(1, pollfd{wakeup_, POLLIN, 0});
    for (const auto& [fd, descriptor] : descriptors_) {
      polled_.push_back(pollfd{fd, static_cast<std::int16_t>(descriptor->events), 0});
    }
    const timespec timeout{wait.count() / std::nano::den, wait.count() % std::nano::den};
    const bool forever = idle && timers_.empty();
    if (ppoll(polled_.data(), polled_.size(), forever ? nullptr : &timeout, nullptr) <= 0) return;

    for (const pollfd& entry : polled_) {
      if (entry.revents == 0) continue;
      if (entry.fd == wakeup_) {
        eventfd_t count = 0;
        eventfd_read(wakeup_, &count);
      } else if (const auto found = descriptors_.find(entry.fd); found != descriptors_.end()) {
        const std::shared_ptr<Descriptor> descriptor = found->second;
        descriptor->ready(entry.revents);
        EndIfForked();
      }
    }
  }

  static inline thread_local ThreadLoop* running_here = nullptr;

  const int wakeup_;
  std::mutex mutex_;
  std::vector<Task> inbox_;     // under mutex_
  bool asleep_ = false;         // under mutex_
  Fate fate_ = Fate::kRunning;  // under mutex_

  std::vector<Task> ready_;
  std::vector<Task> running_;
  TimerId last_timer_ = 0;
  std::map<std::pair<Time, TimerId>, Task> timers_;
  std::unordered_map<TimerId, Time> due_;
  std::map<int, std::shared_ptr<Descriptor>> descriptors_;
  std::vector<pollfd> polled_;
  std::vector<std::uint64_t> entropy_;
  std::thread thread_;
};

}  // namespace

std::shared_ptr<EventLoop> NewEventLoop() {
  return std::shared_ptr<ThreadLoop>(new ThreadLoop, [](ThreadLoop* loop) { loop->Retire(); });
}

}  // namespace metastore
