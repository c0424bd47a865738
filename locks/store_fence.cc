#include "locks/store_fence.h"

#include <fmt/core.h>

#include <vector>

#include "core/json.h"
#include "core/path.h"
#include "core/retrying.h"
#include "core/text.h"

namespace metastore::internal {
namespace {

template <typename T>
Future<T> Within(Time deadline, StoreCore& core, Future<T> call) {
  return WithDeadline(*core.loop(), std::move(call), deadline,
                      MakeError(Error::kTimeout, "timed out on the fence of a lock's writes"));
}

// Every later release names its capabilities, even if it uses none. An operator takes no lock.
absl::Status CheckClosesFences(const Record& record) {
  const Json member = Json::Parse(record.value).value_or(Json());
  if (!record.stat.ephemeral || !member["capabilities"].is_null()) return absl::OkStatus();
  if (member["role"].AsString() == "operator") return absl::OkStatus();
  return MakeError(
      Error::kUnsupported,
      fmt::format("this store cannot guard writes while a client of release 0.1.0 "
                  "uses it; they work again once the session of pid {} on {} has ended",
                  member["pid"].AsInteger().value_or(0),
                  Quote(member["host"].AsString().value_or(""))));
}

}  // namespace

bool StoreFence::IsOpen(const FenceName& fence) const {
  const std::shared_ptr<Session>& present = core_.dispatcher().route().session;
  return fence && fence == fence_ && present && present == session_.lock();
}

void StoreFence::GiveUp(const FenceName& fence) {
  if (!IsOpen(fence)) return;
  session_.lock()->Call(&Backend::CloseFence, *std::exchange(fence_, nullptr)).Detach();
}

Future<FenceName> StoreFence::Open(Time deadline) {
  if (IsOpen(fence_)) return Future<FenceName>::Ready(fence_);
  Future<FenceName> opened = awaiting_open_.Add();
  if (awaiting_open_.size() == 1) Reopen();
  return Within(deadline, core_, std::move(opened));
}

// It runs on when its callers time out. A fence whose name was dropped would stay open for nothing.
Background StoreFence::Reopen() {
  const auto self = shared_from_this();
  const std::shared_ptr<Session> session = core_.dispatcher().route().session;
  Result<std::string> opened = MakeError(Error::kSessionLost, "the session ended");
  if (session) opened = co_await retrying::Call(session, &Backend::OpenFence);
  if (!opened.ok()) co_return awaiting_open_.Complete(opened.status());
  fence_ = std::make_shared<const std::string>(*std::move(opened));
  session_ = session;
  awaiting_open_.Complete(fence_);
}

Future<void> StoreFence::Close(std::shared_ptr<Session> session, std::string fence, Time deadline) {
  if (fence_ && *fence_ == fence) fence_ = nullptr;
  return Within(deadline, core_, retrying::Call(session, &Backend::CloseFence, std::move(fence)));
}

Future<void> StoreFence::CheckAllMembersCloseFences(Time deadline) {
  (void)co_await turn_.Enter();
  absl::Status status;
  if (!watching_members_) {
    const std::function<void(const Event&)> on_event = [this](const Event& event) {
      members_changed_ |= event.type == EventType::kCreated || event.type == EventType::kResync;
    };
    auto watching = core_.StartWatch(std::string(kMembersPath), on_event, members_watch_);
    status = co_await watching;
    watching_members_ = status.ok();
  }
  if (status.ok() && std::exchange(members_changed_, false)) {
    status = co_await ReadNewMembers(deadline);
    members_changed_ |= !status.ok();
  }
  turn_.Leave();
  co_return status;
}

Future<void> StoreFence::ReadNewMembers(Time deadline) {
  const ReadOptions options{.fresh = true, .timeout = deadline - core_.loop()->Now()};
  auto listing = core_.Children(std::string(kMembersPath), options);
  const auto names = co_await listing;
  METASTORE_CO_CHECK(names);
  std::vector<Future<std::optional<Record>>> reads;
  for (const std::string& name : *names) {
    if (!known_members_.contains(name)) {
      reads.push_back(core_.Get(JoinPath(kMembersPath, name), options));
    }
  }
  for (Future<std::optional<Record>>& read : reads) {
    const auto member = co_await read;
    METASTORE_CO_CHECK(member);
    const absl::Status closes = *member ? CheckClosesFences(**member) : absl::OkStatus();
    METASTORE_CO_CHECK(closes);
  }
  known_members_ = std::set<std::string>(names->begin(), names->end());
  co_return absl::OkStatus();
}

}  // namespace metastore::internal
