// What keeps fork() from harming either process. docs/processes.md has the rules. Thread-safe.
//
// A child has none of the library's threads, and shares its sockets with the parent. So whatever it
// inherits is frozen: no task of an inherited loop is run, and none is destroyed either, since a
// destructor could write to one of those sockets.
#pragma once

#include <metastore/executor.h>

#include <mutex>

namespace metastore::internal {

// Remembers which process made it.
class ProcessBound {
 public:
  ProcessBound();

  // Whether this process got it from a parent.
  bool inherited() const;

 private:
  unsigned forks_;
};

// Whether `executor`, which may be null, is one of the library's and was inherited.
bool IsInherited(const Executor* executor);

// Makes fork() in other threads wait while it exists. Guards may nest.
class ForkGuard {
 public:
  ForkGuard() { Enter(); }
  ~ForkGuard() { Leave(); }
  ForkGuard(const ForkGuard&) = delete;
  ForkGuard& operator=(const ForkGuard&) = delete;

  static void Enter();
  static void Leave();
};

// For data that a child may still use. As fork() waits for its holder, the child finds the mutex
// free and the data whole. Hold it briefly.
class ForkSafeMutex {
 public:
  void lock() {
    ForkGuard::Enter();
    mutex_.lock();
  }
  void unlock() {
    mutex_.unlock();
    ForkGuard::Leave();
  }

 private:
  std::mutex mutex_;
};

}  // namespace metastore::internal
