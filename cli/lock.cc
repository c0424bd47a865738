// `metastore lock`: runs a program for as long as a queued lock is held, and no longer.
#include <metastore/queued_lock.h>

#include <dirent.h>
#include <fmt/core.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstring>
#include <fstream>
#include <thread>

#include "cli/context.h"
#include "core/text.h"

namespace metastore::cli {
namespace {

constexpr auto kGrace = std::chrono::seconds(2);

// Every live process below this one. A process group would be simpler, but would take the terminal
// away from the program, and miss the children that leave the group.
std::vector<pid_t> Descendants() {
  std::multimap<pid_t, pid_t> children;
  DIR* const processes = opendir("/proc");
  if (processes == nullptr) return {};
  while (const dirent* entry = readdir(processes)) {
    const auto pid = ParsePositive(entry->d_name);
    std::string stat;
    if (!pid || !std::getline(std::ifstream(fmt::format("/proc/{}/stat", *pid)), stat, '\0')) {
      continue;
    }
    // "PID (NAME) STATE PARENT ...", where the name may hold anything.
    const char* const state = stat.c_str() + stat.rfind(')') + 2;
    if (*state != 'Z') children.emplace(std::atoi(state + 1), static_cast<pid_t>(*pid));
  }
  closedir(processes);
  std::vector<pid_t> found = {getpid()};
  for (std::size_t i = 0; i < found.size(); ++i) {
    while (auto child = children.extract(found[i])) found.push_back(child.mapped());
  }
  return {found.begin() + 1, found.end()};
}

// The program and all that it starts.
class Job {
 public:
  Job(std::vector<std::string> words, Token token) {
    std::string fence = fmt::format("METASTORE_FENCE={}", token);
    std::vector<char*> environment = {fence.data()};
    for (char** each = environ; *each != nullptr; ++each) {
      if (!std::string_view(*each).starts_with("METASTORE_FENCE=")) environment.push_back(*each);
    }
    environment.push_back(nullptr);
    std::vector<char*> argv;
    for (std::string& word : words) argv.push_back(word.data());
    argv.push_back(nullptr);
    const std::string complaint =
        fmt::format("metastore: cannot run {}: ", internal::Quote(words[0]));

    // Orphans become our children, so that they can still be found.
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    std::signal(SIGCHLD, SIG_DFL);
    pid_ = fork();
    if (pid_ == 0) Become(argv.data(), environment.data(), complaint);
    if (pid_ < 0) Fail(Error::kInternal, fmt::format("cannot fork: {}", std::strerror(errno)));
    waiter_ = std::jthread([this] { Reap(); });
  }

  const Latch& ended() const { return ended_; }

  // As a shell would give it.
  int Wait() {
    waiter_.join();
    return WIFSIGNALED(status_) ? 128 + WTERMSIG(status_) : WEXITSTATUS(status_);
  }

  // Whether there was anyone to signal.
  static bool Signal(int number) {
    bool any = false;
    for (const pid_t pid : Descendants()) any |= kill(pid, number) == 0;
    return any;
  }

  static void End() {
    const auto deadline = std::chrono::steady_clock::now() + kGrace;
    Signal(SIGTERM);
    while (Signal(std::chrono::steady_clock::now() < deadline ? 0 : SIGKILL)) {
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
    }
  }

 private:
  // The parent has threads, so nothing here may allocate.
  [[noreturn]] static void Become(char** argv, char** environment, std::string_view complaint) {
    // If we are killed outright, the lock goes with our session.
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    std::signal(SIGPIPE, SIG_DFL);
    execvpe(argv[0], argv, environment);
    const bool missing = errno == ENOENT;
    const std::string_view cause = missing ? "no such program\n" : "it is not executable\n";
    for (const std::string_view part : {complaint, cause}) {
      if (write(STDERR_FILENO, part.data(), part.size()) < 0) break;
    }
    _exit(missing ? 127 : 126);
  }

  void Reap() {
    pid_t reaped = 0;
    do {
      reaped = wait(&status_);
    } while (reaped != pid_ && (reaped >= 0 || errno == EINTR));
    ended_.Set();
  }

  pid_t pid_ = -1;
  int status_ = 0;
  Latch ended_;
  std::jthread waiter_;
};

LockHandle Acquire(Context& context, const Arguments& arguments) {
  arguments.Exclude("wait", "no-wait");
  arguments.Exclude("shared", "permits");
  const std::string& path = PathOf(arguments);
  const std::optional<int> permits = arguments.Count("permits");
  WaitOptions options = {.wait = arguments.Time("wait")};
  if (arguments.Has("no-wait")) options.wait = Duration::zero();

  const Store& store = context.Writer();
  if (permits) return Await(Semaphore(store, path, *permits).Acquire(options));
  if (arguments.Has("shared")) return Await(ReadWriteLock(store, path).LockShared(options));
  return Await(Mutex(store, path).Lock(options));
}

}  // namespace

void RunUnderLock(Context& context, const Arguments& arguments) {
  const LockHandle lock = Acquire(context, arguments);
  const std::optional<Token> token = lock.ValidToken();
  if (!token) Fail(Error::kLockLost, fmt::format("lost the lock {} at once", lock.path()));

  // A suspended lock may have another holder already, so that counts as lost.
  Latch lost;
  std::string cause = "its session ran out";
  Subscription changes = lock.OnChange([&](const LockEvent& event) {
    if (event.state == LockState::kHeld) return;
    if (!event.detail.empty()) cause = event.detail;
    lost.Set();
  });

  Job job({arguments.operands.begin() + 1, arguments.operands.end()}, *token);
  bool signalled = false;
  // The program decides what a signal means, and keeps the lock while it cleans up.
  while (!WaitReadable(job.ended().descriptor(), lost.descriptor())) {
    const CaughtSignal caught = TakeSignal();
    if (!caught.from_terminal) Job::Signal(caught.number);
    signalled = true;
  }
  const bool held = !lost.is_set() && lock.ValidToken().has_value();
  if (!held || signalled) Job::End();
  context.set_exit_code(job.Wait());
  changes.Cancel();
  if (!held) {
    Fail(Error::kLockLost, fmt::format("lost the lock {} while {} ran: {}", lock.path(),
                                       internal::Quote(arguments.operands[1]), cause));
  }
}

}  // namespace metastore::cli
