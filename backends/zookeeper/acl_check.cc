#include "backends/zookeeper/acl_check.h"

#include <algorithm>
#include <utility>

namespace metastore::internal::zk {
namespace {

constexpr std::size_t kLanes = 16;
// All lanes together stay well below the 1,000 open requests at which a server throttles everyone.
constexpr std::size_t kAclsPerLane = 32;
// Fewer lists than this do not repay the lanes' sessions.
constexpr std::size_t kFewestAclsForLanes = 1000;
constexpr int kMostLaneFailures = 3;
// Nothing else ends a lane's wait when the session is closed.
constexpr Duration kLongestWaitOnLane = std::chrono::seconds(2);
// On the session's connection, heartbeats queue behind these.
constexpr std::size_t kAclsAtOnce = 256;

}  // namespace

Future<std::vector<bool>> AclCheck::AreRestricted(std::vector<std::string> paths) {
  const auto replies = co_await Read(std::move(paths));
  METASTORE_CO_CHECK(replies);
  std::vector<bool> restricted;
  for (const Connection::AclReply& reply : *replies) {
    restricted.push_back(reply.code != Code::kNoNode && !IsOpen(reply.acl));
  }
  co_return restricted;
}

// The caller may know of the nodes from the side connection, whose server may be ahead of this one.
Future<void> AclCheck::CatchUp() {
  const auto connection = session_.connection();
  METASTORE_CO_CHECK(connection);
  if (session_.standalone()) co_return absl::OkStatus();
  co_return co_await (*connection)->Barrier();
}

Future<AclCheck::Replies> AclCheck::Read(std::vector<std::string> paths) {
  const absl::Status caught_up = co_await CatchUp();
  METASTORE_CO_CHECK(caught_up);
  const auto connection = session_.connection();
  METASTORE_CO_CHECK(connection);
  if (std::exchange(beside_, *connection) != *connection) lanes_.clear();
  if (lanes_.empty() && (paths.size() < kFewestAclsForLanes || failures_ == kMostLaneFailures)) {
    co_return co_await AskOnSession(paths);
  }
  absl::Status status;
  if (lanes_.empty()) status = co_await OpenLanes();
  Work work;
  work.paths = paths;
  work.replies.resize(paths.size());
  if (status.ok()) {
    std::vector<Future<void>> asking;
    for (const auto& lane : lanes_) asking.push_back(AskOnLane(lane.get(), &work));
    status = co_await AllOf(std::move(asking));
  }
  if (status.ok()) co_return std::move(work.replies);
  // All of them go: if this host has reached maxClientCnxns, other clients need the places more.
  ++failures_;
  lanes_.clear();
  co_return co_await AskOnSession(paths);
}

Future<void> AclCheck::OpenLanes() {
  Timer deadline(loop_);
  deadline.After(kLongestWaitOnLane, [this] {
    for (const auto& lane : lanes_) lane->Close();
  });
  std::vector<Future<void>> opening;
  while (lanes_.size() < kLanes) {
    SideConnection& lane = *lanes_.emplace_back(std::make_unique<SideConnection>(loop_));
    opening.push_back(lane.Open(beside_->endpoint(), session_.timeout()));
  }
  const absl::Status opened = co_await AllOf(std::move(opening));
  METASTORE_CO_CHECK(opened);
  for (const auto& lane : lanes_) {
    if (session_.SharesServerWith(lane->session())) continue;
    co_return MakeError(Error::kUnavailable, "a lane has reached another server, which may lag");
  }
  co_return absl::OkStatus();
}

Future<void> AclCheck::AskOnLane(SideConnection* lane, Work* work) {
  Timer deadline(loop_);
  while (work->next < work->paths.size()) {
    const std::size_t first = work->next;
    const std::size_t count = std::min(work->paths.size() - first, kAclsPerLane);
    work->next += count;
    deadline.After(kLongestWaitOnLane, [lane] { lane->Close(); });
    auto replies = co_await lane->ReadAcls(work->paths.subspan(first, count));
    METASTORE_CO_CHECK(replies);
    std::ranges::move(*replies, std::span(work->replies).subspan(first).begin());
  }
  co_return absl::OkStatus();
}

Future<AclCheck::Replies> AclCheck::AskOnSession(std::span<const std::string> paths) {
  Replies all;
  while (all.size() < paths.size()) {
    const auto connection = session_.connection();
    METASTORE_CO_CHECK(connection);
    const auto rest = paths.subspan(all.size());
    const auto some = rest.first(std::min(rest.size(), kAclsAtOnce));
    auto replies = co_await (*connection)->ReadAcls(some);
    METASTORE_CO_CHECK(replies);
    for (Connection::AclReply& reply : *replies) {
      if (IsAboutSession(reply.code)) co_return ToStatus(reply.code, "/");
      all.push_back(std::move(reply));
    }
  }
  co_return all;
}

}  // namespace metastore::internal::zk
