// Where and when code runs. A store makes its own threads unless Options names others.
#pragma once

#include <absl/functional/any_invocable.h>

#include <chrono>
#include <cstdint>
#include <memory>

namespace metastore {

using Task = absl::AnyInvocable<void()>;
using Duration = std::chrono::nanoseconds;

// CLOCK_BOOTTIME, which goes on counting while the machine is suspended. EventLoop::Now reads it.
struct BootClock {};
using Time = std::chrono::time_point<BootClock, Duration>;

// Runs tasks one at a time, in the order posted, and never inside Post.
// Must be owned by a std::shared_ptr.
class Executor : public std::enable_shared_from_this<Executor> {
 public:
  virtual ~Executor() = default;

  // Thread-safe, and does not block.
  virtual void Post(Task task) = 0;

  // The executor whose task this thread is running, or null.
  static Executor* Current();

  // Makes an executor Current while it runs a task.
  class Scope {
   public:
    explicit Scope(Executor* executor);
    ~Scope();
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    Executor* previous_;
  };
};

// An executor with a clock, timers and randomness. All of a store's protocol state lives on one.
// Its tasks must not block. Only Post and Now may be called from other threads.
class EventLoop : public Executor {
 public:
  using TimerId = std::uint64_t;  // never 0

  virtual Time Now() const = 0;
  virtual TimerId PostAt(Time when, Task task) = 0;
  // Does nothing for 0, or for a timer that has run.
  virtual void Cancel(TimerId timer) = 0;
  virtual std::uint64_t Random() = 0;

  // Calls `ready` with poll(2)'s `revents` for as long as `fd` has any of `events`. A second call
  // for one descriptor replaces the first. Simulated loops have no descriptors and ignore this.
  virtual void WatchDescriptor(int /*fd*/, int /*events*/,
                               absl::AnyInvocable<void(int revents)> /*ready*/) {}
  // Call this before closing the descriptor.
  virtual void ForgetDescriptor(int /*fd*/) {}
};

// An event loop on a thread of its own, which ends with the last reference to it.
// Several stores may share one. Throws std::system_error if the process is out of threads or
// descriptors.
std::shared_ptr<EventLoop> NewEventLoop();

}  // namespace metastore
