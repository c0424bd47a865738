#include "core/fork.h"

#include <pthread.h>

#include <array>
#include <atomic>
#include <chrono>
#include <limits>
#include <thread>

#include "core/simulation.h"

namespace metastore::internal {
namespace {

// A guard can be held around the application's code, such as a log sink, and that code may be
// waiting for the thread that forks. The parent must not hang for the child's sake.
constexpr std::chrono::seconds kLongestWaitForGuards{2};
constexpr std::chrono::microseconds kGuardPollInterval{50};

// A simulation has neither threads nor sockets, so it goes on in a child, as a death test needs.
constexpr unsigned kSimulated = std::numeric_limits<unsigned>::max();

// Threads are spread over several counts, so that they seldom share a cache line.
struct alignas(64) GuardCount {
  std::atomic<int> threads = 0;
};

constinit std::atomic<unsigned> forks_so_far = 0;
constinit std::atomic<int> forks_waiting = 0;
constinit std::array<GuardCount, 32> guard_counts;
constinit thread_local int guard_depth = 0;

std::atomic<int>& OwnGuardCount() {
  constinit static std::atomic<std::size_t> threads = 0;
  thread_local GuardCount& own = guard_counts[threads++ % guard_counts.size()];
  return own.threads;
}

// A thread raises its count and then reads `forks_waiting`. This does the reverse, so at least one
// of the two sees the other.
void BeforeFork() {
  ++forks_waiting;
  const auto deadline = std::chrono::steady_clock::now() + kLongestWaitForGuards;
  for (const GuardCount& count : guard_counts) {
    const int own = guard_depth > 0 && &count.threads == &OwnGuardCount() ? 1 : 0;
    while (count.threads > own && std::chrono::steady_clock::now() < deadline) {
      std::this_thread::sleep_for(kGuardPollInterval);
    }
  }
}

void AfterForkInParent() { --forks_waiting; }

void AfterForkInChild() {
  ++forks_so_far;
  forks_waiting = 0;
  for (GuardCount& count : guard_counts) count.threads = 0;
  if (guard_depth > 0) OwnGuardCount() = 1;
}

[[maybe_unused]] const int kForkHandlers =
    pthread_atfork(BeforeFork, AfterForkInParent, AfterForkInChild);

}  // namespace

ProcessBound::ProcessBound()
    : forks_(IsSimulating() ? kSimulated : forks_so_far.load(std::memory_order_relaxed)) {}

bool ProcessBound::inherited() const {
  return forks_ != forks_so_far.load(std::memory_order_relaxed) && forks_ != kSimulated;
}

bool IsInherited(const Executor* executor) {
  if (forks_so_far.load(std::memory_order_relaxed) == 0) return false;
  const auto* bound = dynamic_cast<const ProcessBound*>(executor);
  return bound != nullptr && bound->inherited();
}

void ForkGuard::Enter() {
  if (guard_depth++ > 0) return;
  std::atomic<int>& count = OwnGuardCount();
  for (++count; forks_waiting != 0; ++count) {
    --count;
    while (forks_waiting != 0) std::this_thread::sleep_for(kGuardPollInterval);
  }
}

void ForkGuard::Leave() {
  if (--guard_depth == 0) --OwnGuardCount();
}

}  // namespace metastore::internal
