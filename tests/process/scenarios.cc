// Programs that fork, exit or run short with stores open. process_test.py runs each of them.
//
//   scenarios NAME URL [NUMBER]
//
// It exits with 0 if all was well. $CREDENTIALS may name a credentials file.
#include <dlfcn.h>
#include <fcntl.h>
#include <metastore/metastore.h>
#include <metastore/migration.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <iostream>
#include <latch>
#include <map>
#include <thread>

#define EXPECT(condition) \
  ((condition) ? void() : Fail("line " + std::to_string(__LINE__) + ": " #condition))

namespace {

using namespace metastore;
using namespace std::chrono_literals;

constexpr unsigned kChildSeconds = 30;

// How many more threads may run. pthread_create, below, keeps to it.
std::atomic<int> spare_threads = 1000;
std::string url;
int number = 0;

[[noreturn]] void Fail(const std::string& why) {
  std::cerr << why << '\n';
  _exit(1);
}

template <typename T>
T Must(absl::StatusOr<T> result) {
  if (!result.ok()) Fail(result.status().ToString());
  return *std::move(result);
}

template <typename T>
T Must(Future<T> future) {
  return Must(future.Get());
}

Options Settings(Duration timeout = 30s) {
  Options options;
  options.timeout = timeout;
  if (const char* file = std::getenv("CREDENTIALS")) options.credentials_file = file;
  return options;
}

bool NamesFork(const absl::Status& status) {
  return MessageOf(status).find("fork") != std::string::npos;
}

template <typename T>
bool FailsForFork(Future<T> future) {
  if constexpr (std::is_void_v<T>) {
    return NamesFork(future.Get());
  } else {
    return NamesFork(future.Get().status());
  }
}

// A handle of every kind.
struct Handles {
  Store store = Must(Connect(url, Settings()));
  Subscription watch = Must(store.Watch("/", [](const Event&) {}));
  ResourceLock lock = Must(LockManager(store).Acquire("/resource", "parent"));
  Subscription changes = lock.OnChange([](const LockEvent&) {});
  LockHandle grant = Must(Mutex(store, "/mutex").Lock());
  Candidate candidate = Must(Election(store, "/leader").Stand("parent"));
  Token office = Must(candidate.Elected());
  Registration registration = Must(ServiceRegistry(store, "/services").Register("parent", ""));
  Cache<std::string> cache = Must(Cache<std::string>::Open(store, "/data"));
  TableView<std::string> table = Must(TableView<std::string>::Open(store, "/data"));
  Counter counter = Must(Counter::Open(store, "/counter"));
  Migrator migrator = Must(Migrator::Open(url, Settings()));
};

// Made before any library's own statics, and so destroyed after them.
std::optional<Handles> handles;

// Keeps the library's threads and mutexes busy.
std::jthread KeepBusy(const Handles& busy) {
  return std::jthread([&busy](const std::stop_token& stop) {
    for (int round = 0; round < 100'000 && !stop.stop_requested(); ++round) {
      Future<Written> put = busy.store.Put("/data/a", "1");
      for (int look = 0; look < 100'000 && !put.ready(); ++look) {
        (void)busy.lock.ValidToken();
        (void)busy.candidate.leadership();
        (void)busy.table.Get("/data/a");
      }
      busy.cache.Get("/data/a").Get().IgnoreError();
    }
  });
}

template <typename Body>
pid_t StartChild(Body body) {
  const pid_t child = fork();
  if (child != 0) return child;
  alarm(kChildSeconds);
  body();
  std::exit(0);
}

void AwaitChild(pid_t child) {
  int status = 0;
  EXPECT(waitpid(child, &status, 0) == child);
  if (status != 0) Fail("the child ended with status " + std::to_string(status));
}

void UseInheritedHandles(Future<void>& pending) {
  Handles& inherited = *handles;
  EXPECT(!inherited.lock.ValidToken() && !inherited.grant.ValidToken());
  EXPECT(inherited.lock.state() != LockState::kHeld);
  EXPECT(inherited.candidate.leadership().role != Role::kLeading);
  EXPECT(!inherited.registration.listed());
  EXPECT(inherited.table.Get("/data/kept") != nullptr);
  EXPECT(pending.ready() && FailsForFork(std::move(pending)));
  EXPECT(FailsForFork(inherited.store.Put("/child", "")));
  EXPECT(FailsForFork(inherited.store.Stats()));
  EXPECT(FailsForFork(inherited.cache.Get("/data/kept")));
  EXPECT(FailsForFork(inherited.counter.Next()));
  EXPECT(FailsForFork(inherited.lock.Release()));
  EXPECT(FailsForFork(inherited.migrator.Status()));
  absl::Status heard;
  inherited.store.Close().OnReady([&](absl::Status status) { heard = std::move(status); });
  EXPECT(NamesFork(heard));
}

void ForkWithHandles() {
  handles.emplace();
  Must(handles->store.Put("/data/kept", "1"));
  EXPECT(handles->table.Refresh().Get().ok());
  const std::optional<Token> token = handles->lock.ValidToken();
  Future<void> pending = handles->lock.Ended();
  {
    const std::jthread busy = KeepBusy(*handles);
    for (int i = 0; i < 10; ++i) AwaitChild(StartChild([&] { UseInheritedHandles(pending); }));
  }
  EXPECT(token && handles->lock.ValidToken() == token && !pending.ready());
  EXPECT(Must(handles->store.Get("/resource", {.fresh = true})));
  EXPECT(!Must(handles->store.Get("/child", {.fresh = true})));
  EXPECT(Must(handles->store.Stats()).sessions_lost == 0);
}

// The number says whether the backend can run in a child.
void OpenInChild() {
  handles.emplace();
  const std::jthread busy = KeepBusy(*handles);
  AwaitChild(StartChild([] {
    Future<Store> own = Connect(url, Settings());
    EXPECT(number ? Must(own.Get()).Put("/child", "").Get().ok() : FailsForFork(std::move(own)));
  }));
}

void ForkInCallback() {
  const Store store = Must(Connect(url, Settings()));
  Promise<pid_t> forked;
  Future<pid_t> child = forked.future();
  std::latch queued(1);
  store.Ready().OnReady([&](const absl::Status&) {
    queued.wait();
    forked.Set(fork());
  });
  // The task behind it is the parent's alone.
  Future<void> second = store.Ready();
  EXPECT(store.Ready().Get().ok());
  second.OnReady([parent = getpid()](const absl::Status&) { EXPECT(getpid() == parent); });
  queued.count_down();
  AwaitChild(Must(std::move(child)));
  Must(store.Put("/a", ""));
}

void ReopenWhileChildLives() {
  std::optional<Store> store = Must(Connect(url, Settings()));
  const pid_t child = StartChild([] { pause(); });
  store.reset();
  const absl::Status reopened = Connect(url, Settings()).Get().status();
  kill(child, SIGKILL);
  EXPECT(reopened.ok());
}

void ExitWithStaticHandles() { handles.emplace(); }

void ExitWhileBusy() {
  static const Handles* const leaked = new Handles;
  KeepBusy(*leaked).detach();
  Must(leaked->store.Put("/data/b", ""));
}

void ExitWhileOpening() {
  static std::optional<Store> store;
  store = Must(Open(url, Settings()));
}

void ExitInListener() {
  handles.emplace();
  static Subscription watch =
      Must(handles->store.Watch("/exit", [](const Event&) { std::exit(0); }));
  const Store other = Must(Connect(url, Settings()));
  other.Put("/exit", "").Detach();
  std::this_thread::sleep_for(std::chrono::seconds(kChildSeconds));
  Fail("the listener did not end the process");
}

// The handler runs after those that libraries register when the first store opens. A store's own
// threads may be at work just as late.
void ConnectLateInExit() {
  EXPECT(std::atexit([] { Must(Must(Connect(url, Settings())).Put("/a", "")); }) == 0);
  Must(Must(Connect(url, Settings())).Put("/a", ""));
}

void OutliveStore() {
  std::optional<Store> store = Must(Connect(url, Settings()));
  const Subscription watch = Must(store->Watch("/", [](const Event&) {}));
  const ResourceLock lock = Must(LockManager(*store).Acquire("/resource", ""));
  const Candidate candidate = Must(Election(*store, "/leader").Stand(""));
  store.reset();
  EXPECT(!lock.ValidToken() && !candidate.ValidToken());
  EXPECT(!lock.Put("/a", "").Get().ok());
  EXPECT(lock.Release().Get().ok());
}

// Any status is right while it lasts, and afterwards all must work.
template <typename Relieve>
void RunShort(Relieve relieve) {
  {
    const absl::StatusOr<Store> store = Connect(url, Settings(300ms)).Get();
    if (store.ok()) store->Put("/a", "").Get().IgnoreError();
    EXPECT(ErrorOf(store) != Error::kInternal);
    Migrator::Open(url, Settings(300ms)).IgnoreError();
  }
  relieve();
  Must(Must(Connect(url, Settings())).Put("/a", ""));
}

void FewDescriptors() {
  rlimit usual{};
  getrlimit(RLIMIT_NOFILE, &usual);
  const rlimit low{64, usual.rlim_max};
  setrlimit(RLIMIT_NOFILE, &low);
  while (open("/dev/null", O_RDONLY) >= 0) {
  }
  for (int i = 0; i < number; ++i) close(63 - i);
  RunShort([&] { setrlimit(RLIMIT_NOFILE, &usual); });
}

void FewThreads() {
  spare_threads = number;
  RunShort([] { spare_threads += 1000; });
}

// The backend's library has started by then.
void FewThreadsLater() {
  Must(Must(Connect(url, Settings())).Put("/a", ""));
  FewThreads();
}

// A library that starts its threads anew may find none, and then hangs when it waits for their end.
void ReopenWithThreadsOnlyForTheStore() {
  Must(Must(Connect(url, Settings())).Put("/a", ""));
  spare_threads = 2;
  Must(Must(Connect(url, Settings())).Put("/a", ""));
}

void FewDescriptorsLater() {
  Must(Must(Connect(url, Settings())).Put("/a", ""));
  FewDescriptors();
}

}  // namespace

// RLIMIT_NPROC does not bind root, and counts the threads of other processes too.
extern "C" int pthread_create(pthread_t* thread, const pthread_attr_t* attributes,
                              void* (*body)(void*), void* argument) noexcept {
  static const auto real =
      reinterpret_cast<decltype(&pthread_create)>(dlsym(RTLD_NEXT, "pthread_create"));
  struct Start {
    ~Start() { ++spare_threads; }
    void* (*body)(void*);
    void* argument;
  };
  std::unique_ptr<Start> start(new Start{body, argument});
  if (--spare_threads < 0) return EAGAIN;
  const auto run = [](void* given) {
    const std::unique_ptr<Start> own(static_cast<Start*>(given));
    return own->body(own->argument);
  };
  return real(thread, attributes, run, start.release());
}

int main(int argc, char** argv) {
  const std::map<std::string, void (*)()> scenarios = {
      {"fork-with-handles", ForkWithHandles},
      {"open-in-child", OpenInChild},
      {"fork-in-callback", ForkInCallback},
      {"reopen-while-child-lives", ReopenWhileChildLives},
      {"exit-with-static-handles", ExitWithStaticHandles},
      {"exit-while-busy", ExitWhileBusy},
      {"exit-while-opening", ExitWhileOpening},
      {"exit-in-listener", ExitInListener},
      {"connect-late-in-exit", ConnectLateInExit},
      {"outlive-store", OutliveStore},
      {"few-descriptors", FewDescriptors},
      {"few-descriptors-later", FewDescriptorsLater},
      {"few-threads", FewThreads},
      {"few-threads-later", FewThreadsLater},
      {"reopen-with-threads-only-for-the-store", ReopenWithThreadsOnlyForTheStore},
  };
  if (argc < 3 || !scenarios.contains(argv[1])) return 2;
  url = argv[2];
  number = argc > 3 ? std::stoi(argv[3]) : 0;
  scenarios.at(argv[1])();
}
