// A service whose leader answers each name in /requests with a greeting in /replies.
//   greeter URL NODE
// docs/tutorial.md explains it piece by piece.
#include <metastore/metastore.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <cstdlib>
#include <iostream>
#include <mutex>
#include <string>
#include <utility>

namespace {

// Waits for a call, and ends the program if it failed.
template <typename T>
T Must(metastore::Future<T> call) {
  auto result = call.Get();
  if (result.ok()) return *std::move(result);
  std::cerr << result.status().message() << '\n';
  std::exit(1);
}

absl::Status Answer(const metastore::Store& store, const std::string& id,
                    const std::string& greeting) {
  using metastore::Error;
  const auto request = store.Get("/requests/" + id).Get();
  if (!request.ok()) return request.status();
  if (!request->has_value()) return absl::OkStatus();  // it has been answered already

  const std::string reply = greeting + ", " + (*request)->value;
  const auto written = store.Put("/replies/" + id, reply, {.if_absent = true}).Get();
  if (!written.ok() && metastore::ErrorOf(written) != Error::kBadVersion) return written.status();

  const absl::Status deleted = store.Delete("/requests/" + id).Get();
  return metastore::ErrorOf(deleted) == Error::kNotFound ? absl::OkStatus() : deleted;
}

class Wakeup {
 public:
  void Notify() {
    const std::lock_guard lock(mutex_);
    notified_ = true;
    changed_.notify_one();
  }

  // Waits for a second at most, and says whether Notify has been called since the last Wait.
  bool Wait() {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, std::chrono::seconds(1), [this] { return notified_; });
    return std::exchange(notified_, false);
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  bool notified_ = false;
};

metastore::Subscription WatchRequests(const metastore::Store& store, Wakeup& wakeup) {
  return Must(store.Watch("/requests", [&wakeup](const metastore::Event&) { wakeup.Notify(); }));
}

metastore::Subscription FollowRole(const metastore::Candidate& candidate, Wakeup& wakeup) {
  return candidate.OnChange([&wakeup](const metastore::Leadership& now) {
    if (now.role == metastore::Role::kLeading) std::cout << "leading with token " << now.token;
    if (now.role == metastore::Role::kFollowing) std::cout << "following " << now.leader;
    if (now.role == metastore::Role::kNoLeader) std::cout << "no leader";
    std::cout << '\n' << std::flush;
    wakeup.Notify();
  });
}

metastore::DynamicConfig OpenConfig(const metastore::Store& store) {
  metastore::ConfigOptions options;
  options.base = {{"greeting", "Hello"}};
  return Must(metastore::DynamicConfig::Open(store, "/config", options));
}

absl::Status AnswerAll(const metastore::Store& store, const metastore::Candidate& candidate,
                       const metastore::DynamicConfig& config) {
  if (!candidate.ValidToken()) return absl::OkStatus();
  const auto ids = store.Children("/requests", {.fresh = true}).Get();
  if (!ids.ok()) return ids.status();
  absl::Status status = config.Refresh().Get();
  if (!status.ok()) return status;
  for (const std::string& id : *ids) {
    if (!candidate.ValidToken()) break;
    status.Update(Answer(store, id, config.Get("greeting").value_or("")));
  }
  return status;
}

std::atomic<bool> stopping = false;

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: greeter URL NODE\n";
    return 2;
  }
  for (const int signal : {SIGINT, SIGTERM}) std::signal(signal, [](int) { stopping = true; });

  metastore::Options options;
  options.name = argv[2];  // how the command refers to this client
  const metastore::Store store = Must(metastore::Connect(argv[1], options));

  Wakeup wakeup;
  const metastore::DynamicConfig config = OpenConfig(store);
  const metastore::Subscription requests = WatchRequests(store, wakeup);
  const metastore::Candidate candidate = Must(metastore::Election(store, "/leader").Stand(argv[2]));
  const metastore::Subscription role = FollowRole(candidate, wakeup);

  absl::Status status;
  while (!stopping) {
    if (!wakeup.Wait() && status.ok()) continue;
    status = AnswerAll(store, candidate, config);
    if (!status.ok()) std::cerr << "trying again: " << status.message() << '\n';
  }
}  // The candidate resigns here, so that another node can lead at once.
