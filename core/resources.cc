#include "core/resources.h"

#include <fmt/core.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <future>
#include <vector>

namespace metastore::internal {
namespace {

// A thread inherits the mask of the one that starts it.
class SignalsBlocked {
 public:
  SignalsBlocked() {
    sigset_t all;
    sigfillset(&all);
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGPROF}) sigdelset(&all, fault);
    pthread_sigmask(SIG_SETMASK, &all, &previous_);
  }
  ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &previous_, nullptr); }
  SignalsBlocked(const SignalsBlocked&) = delete;
  SignalsBlocked& operator=(const SignalsBlocked&) = delete;

 private:
  sigset_t previous_{};
};

absl::Status CheckSpareDescriptors(int count) {
  absl::Status status;
  std::vector<int> taken;
  while (status.ok() && std::ssize(taken) < count) {
    if (const int fd = eventfd(0, EFD_CLOEXEC); fd >= 0) {
      taken.push_back(fd);
    } else {
      status = OutOfResources(std::system_error(errno, std::generic_category()));
    }
  }
  for (const int fd : taken) close(fd);
  return status;
}

absl::Status CheckSpareThreads(int count) {
  absl::Status status;
  std::promise<void> release;
  const std::shared_future<void> released = release.get_future().share();
  std::vector<std::thread> taken;
  while (status.ok() && std::ssize(taken) < count) {
    absl::StatusOr<std::thread> thread = StartThread([released] { released.wait(); });
    status = thread.status();
    if (thread.ok()) taken.push_back(*std::move(thread));
  }
  release.set_value();
  for (std::thread& thread : taken) thread.join();
  return status;
}

}  // namespace

absl::Status OutOfResources(const std::system_error& error) {
  const bool descriptors = error.code() == std::errc::too_many_files_open ||
                           error.code() == std::errc::too_many_files_open_in_system;
  return MakeError(
      Error::kOverloaded,
      fmt::format(fmt::runtime(descriptors ? "the process is out of file descriptors ({}); close "
                                             "some, or raise `ulimit -n`"
                                           : "the process cannot start a thread ({}); end some, or "
                                             "raise `ulimit -u` or its container's limit"),
                  error.code().message()));
}

absl::StatusOr<std::thread> StartThread(Task body) {
  const SignalsBlocked blocked;
  try {
    return std::thread(std::move(body));
  } catch (const std::system_error& error) {
    return OutOfResources(error);
  }
}

absl::Status CheckSpare(int descriptors, int threads) {
  absl::Status status = CheckSpareDescriptors(descriptors);
  return status.ok() ? CheckSpareThreads(threads) : status;
}

}  // namespace metastore::internal
