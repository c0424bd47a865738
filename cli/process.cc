#include "cli/process.h"

#include <fmt/core.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <climits>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <ctime>
#include <mutex>

#include "cli/failure.h"
#include "core/text.h"

namespace metastore::cli {
namespace {

// Readable for as long as a signal is pending, so that it wakes every thread that waits.
int signal_descriptor = -1;
std::atomic<int> pending_signal = 0;
std::atomic<bool> signal_from_terminal = false;
std::atomic<std::int64_t> signal_time_ms = 0;
std::atomic<int> output_errno = 0;
std::atomic<bool> output_was_cut = false;

std::int64_t NowMs() {
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC, &now);
  return std::int64_t{now.tv_sec} * 1000 + now.tv_nsec / 1'000'000;
}

void RequestEnd(int number, bool from_terminal) {
  if (pending_signal != 0) return;
  signal_time_ms = NowMs();
  signal_from_terminal = from_terminal;
  pending_signal = number;
  eventfd_write(signal_descriptor, 1);
}

void OnSignal(int number, siginfo_t* info, void* /*context*/) {
  const int saved_errno = errno;
  // Tools such as timeout(1) send one signal twice in a row; that is no impatience.
  if (pending_signal != 0 && NowMs() - signal_time_ms >= 1000) _exit(128 + number);
  RequestEnd(number, info->si_code == SI_KERNEL);
  errno = saved_errno;
}

// Whether either of the two is ready. That takes precedence over a pending signal.
bool Poll(pollfd one, pollfd other = {-1, 0, 0}) {
  pollfd all[] = {one, other, {signal_descriptor, POLLIN, 0}};
  while (poll(all, std::size(all), -1) < 0 && errno == EINTR) {
  }
  return all[0].revents != 0 || all[1].revents != 0;
}

}  // namespace

void CatchSignals() {
  signal_descriptor = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
  struct sigaction action = {};
  action.sa_sigaction = OnSignal;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGINT, &action, nullptr);
  sigaction(SIGTERM, &action, nullptr);
  // nohup asks for SIGHUP to stay ignored.
  if (std::signal(SIGHUP, SIG_IGN) != SIG_IGN) sigaction(SIGHUP, &action, nullptr);
  std::signal(SIGPIPE, SIG_IGN);
}

void ReleaseSignals() {
  for (const int number : {SIGINT, SIGTERM, SIGPIPE}) std::signal(number, SIG_DFL);
  if (std::signal(SIGHUP, SIG_DFL) == SIG_IGN) std::signal(SIGHUP, SIG_IGN);
  if (PendingSignal() != 0) FailInterrupted();
}

int PendingSignal() { return pending_signal; }

CaughtSignal TakeSignal() {
  eventfd_t count = 0;
  eventfd_read(signal_descriptor, &count);
  const bool from_terminal = signal_from_terminal;
  return {.number = pending_signal.exchange(0), .from_terminal = from_terminal};
}

void FailInterrupted() { Fail(Error::kCancelled, "interrupted"); }

Latch::Latch() : descriptor_(eventfd(0, EFD_CLOEXEC)) {
  if (descriptor_ < 0) {
    Fail(Error::kInternal, fmt::format("cannot make a descriptor: {}", std::strerror(errno)));
  }
}

Latch::~Latch() { close(descriptor_); }

void Latch::Set() const { eventfd_write(descriptor_, 1); }

bool Latch::is_set() const {
  pollfd one = {descriptor_, POLLIN, 0};
  return poll(&one, 1, 0) > 0;
}

bool WaitReadable(int descriptor, int other) {
  return PendingSignal() == 0 && Poll({descriptor, POLLIN, 0}, {other, POLLIN, 0});
}

void WaitForSignal() { WaitReadable(-1); }

void WaitWhileRead() {
  // With no events asked for, poll still reports a pipe without a reader.
  if (Poll({STDOUT_FILENO, 0, 0})) RequestEnd(SIGPIPE, false);
}

void WriteOutput(std::string_view bytes) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  while (!bytes.empty() && output_errno == 0) {
    if (!Poll({STDOUT_FILENO, POLLOUT, 0})) {
      output_was_cut = true;
      return;
    }
    // A pipe that is writable takes this much without blocking.
    const std::string_view part = bytes.substr(0, PIPE_BUF);
    const ssize_t count = write(STDOUT_FILENO, part.data(), part.size());
    if (count >= 0) {
      bytes.remove_prefix(count);
    } else if (errno != EINTR && errno != EAGAIN) {
      output_errno = errno;
      RequestEnd(SIGPIPE, false);
    }
  }
}

void CheckOutput() {
  if (output_was_cut && PendingSignal() != 0) FailInterrupted();
  if (output_errno == 0 || output_errno == EPIPE) return;
  Fail(Error::kInternal,
       fmt::format("cannot write to standard output: {}", std::strerror(output_errno)));
}

void Complain(std::string_view message) {
  std::fputs(fmt::format("metastore: {}\n", internal::Printable(message)).c_str(), stderr);
}

std::string ReadInput() {
  char buffer[64 << 10];
  while (WaitReadable(STDIN_FILENO)) {
    const ssize_t count = read(STDIN_FILENO, buffer, sizeof buffer);
    if (count >= 0) return std::string(buffer, count);
    if (errno != EINTR && errno != EAGAIN) {
      Refuse(fmt::format("cannot read standard input: {}", std::strerror(errno)));
    }
  }
  FailInterrupted();
}

}  // namespace metastore::cli
