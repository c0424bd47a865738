#include "conformance/bare_session.h"

#include <atomic>

#include "core/registry.h"

namespace metastore::testing {
namespace {

// Runs `task` on `loop`, and waits for it.
void RunOn(EventLoop& loop, Task task) {
  Promise<void> done;
  Future<void> finished = done.future();
  loop.Post([task = std::move(task), done = std::move(done)]() mutable {
    task();
    done.Set(absl::OkStatus());
  });
  finished.Get().IgnoreError();
}

}  // namespace

BareSession::BareSession(const std::string& url, const Options& options) {
  static std::atomic<int> sessions = 0;
  BackendContext context;
  context.url = Must(Url::Parse(url));
  if (!options.credentials.empty()) context.credentials = options.credentials.begin()->second;
  context.identity = "bare-session-" + std::to_string(++sessions);
  context.session_timeout = options.session_timeout;
  context.loop = loop_;
  context.listener = listener_;
  const Scheme scheme = internal::FindScheme(context.url.scheme).value_or(Scheme());
  const auto& make = options.backend_factory ? options.backend_factory : scheme.make;

  absl::StatusOr<SessionInfo> connected;
  Eventually([&] {
    RunOn(*loop_, [&] { backend_ = make(context); });
    connected = Call(&Backend::Connect).Get();
    if (!connected.ok()) Close();
    return ErrorOf(connected) != Error::kUnavailable;
  });
  info_ = Must(connected);

  Write member = Write::Put(MemberPath(info_.id), "{}");
  member.ephemeral = true;
  member.if_absent = true;
  const absl::Status registered = Apply(std::move(member)).status();
  if (!registered.ok()) Close();
  Must(registered);
}

BareSession::~BareSession() { Close(); }

std::vector<Error> BareSession::Apply(std::vector<Write> writes) {
  std::vector<Error> outcomes;
  for (const auto& result : Must(Call(&Backend::Apply, std::move(writes)))) {
    outcomes.push_back(ErrorOf(result));
  }
  return outcomes;
}

absl::StatusOr<Written> BareSession::Apply(Write write) {
  const auto results = Call(&Backend::Apply, std::vector{std::move(write)}).Get();
  if (!results.ok()) return results.status();
  return results->at(0);
}

Written BareSession::Put(std::string path, std::string value) {
  return Must(Apply(Write::Put(std::move(path), std::move(value))));
}

std::optional<Record> BareSession::Get(std::string path) {
  return Must(Must(Call(&Backend::Get, std::vector{std::move(path)}, true)).at(0));
}

std::map<std::string, Entry> BareSession::Scan(std::string path) {
  std::map<std::string, Entry> found;
  const PageHandler collect = [&](const std::vector<Entry>& page) {
    for (const Entry& entry : page) {
      EXPECT_TRUE(found.emplace(entry.path, entry).second) << entry.path << " was given twice";
    }
    return Future<void>::Ready(absl::OkStatus());
  };
  Must(Call(&Backend::Scan, std::move(path), ScanOptions(), collect));
  return found;
}

void BareSession::Unwatch(std::string path) {
  RunOn(*loop_, [&] { backend_->Unwatch(path); });
}

void BareSession::Close() {
  if (!backend_) return;
  Call(&Backend::Close).Get().IgnoreError();
  RunOn(*loop_, [&] { backend_.reset(); });
}

}  // namespace metastore::testing
