#include "backends/etcd/room.h"

#include <fmt/core.h>
#include <netdb.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <chrono>
#include <string>
#include <system_error>
#include <thread>
#include <utility>

#include "core/async.h"
#include "core/text.h"

namespace metastore::internal::etcd {
namespace {

constexpr std::chrono::seconds kMetricsTimeout(5);
constexpr std::size_t kMaxMetricsBytes = 8 << 20;
// etcd files each key under its revision, with its versions and its lease.
constexpr std::uint64_t kBytesPerKey = 64;

// Blocks. Empty, or cut short, if the member does not answer.
std::string DownloadMetrics(const HostPort& host) {
  addrinfo hints = {};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (getaddrinfo(host.host.c_str(), std::to_string(host.port).c_str(), &hints, &found) != 0) {
    return "";
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> addresses(found, freeaddrinfo);
  const std::string request =
      fmt::format("GET /metrics HTTP/1.0\r\nHost: {}\r\n\r\n", host.ToString());
  const timeval patience = {kMetricsTimeout.count(), 0};
  std::string page;
  for (; found != nullptr && page.empty(); found = found->ai_next) {
    const int fd = socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0) continue;
    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof(patience));
    setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof(patience));
    if (connect(fd, found->ai_addr, found->ai_addrlen) == 0 &&
        send(fd, request.data(), request.size(), MSG_NOSIGNAL) == std::ssize(request)) {
      std::array<char, 16384> buffer;
      while (page.size() < kMaxMetricsBytes) {
        const ssize_t count = recv(fd, buffer.data(), buffer.size(), 0);
        if (count <= 0) break;
        page.append(buffer.data(), static_cast<std::size_t>(count));
      }
    }
    close(fd);
  }
  return page;
}

Future<std::string> FetchMetrics(EventLoop& loop, const HostPort& host) {
  Promise<std::string> promise;
  Future<std::string> page = promise.future();
  try {
    std::thread([host, promise = std::move(promise)]() mutable {
      promise.Set(DownloadMetrics(host));
    }).detach();
  } catch (const std::system_error& error) {
    return Future<std::string>::Ready(MakeError(Error::kOverloaded, error.what()));
  }
  return WithDeadline(loop, std::move(page), loop.Now() + kMetricsTimeout, absl::CancelledError());
}

// 0 if the page lacks it.
std::int64_t Gauge(std::string_view page, std::string_view name) {
  const std::string start = fmt::format("\n{} ", name);
  const std::size_t at = page.find(start);
  if (at == std::string_view::npos) return 0;
  const std::size_t end = page.find('\n', at + 1);
  double value = 0;
  if (end != std::string_view::npos) {
    std::from_chars(page.data() + at + start.size(), page.data() + end, value);
  }
  return value > 0 && value < 1e18 ? static_cast<std::int64_t>(value) : 0;
}

}  // namespace

Future<pb::StatusReply> ReadStatus(std::shared_ptr<Connection> connection) {
  auto call = connection->Call("Maintenance/Status", "", Effect::kReads);
  const auto bytes = co_await call;
  if (ErrorOf(bytes) == Error::kUnavailable || ErrorOf(bytes) == Error::kSessionLost) {
    co_return bytes.status();
  }
  pb::StatusReply status;
  const absl::Status parsed = Parse(bytes.value_or(""), status, Effect::kReads);
  METASTORE_CO_CHECK(parsed);
  if (status.quota_bytes() != 0 || connection->uses_tls()) co_return std::move(status);

  const auto page = co_await FetchMetrics(connection->loop(), connection->host());
  if (page.ok()) {
    status.set_quota_bytes(Gauge(*page, "etcd_server_quota_backend_bytes"));
    status.set_bytes_in_use(Gauge(*page, "etcd_mvcc_db_total_size_in_use_in_bytes"));
  }
  co_return std::move(status);
}

Future<void> CheckRoom(std::shared_ptr<Connection> connection, std::uint64_t records,
                       std::uint64_t bytes) {
  const absl::Status revisions = connection->history().CheckRevisionsLeft();
  METASTORE_CO_CHECK(revisions);
  const std::string address = connection->host().ToString();
  const auto status = co_await ReadStatus(connection);
  METASTORE_CO_CHECK(status);
  for (const std::string& alarm : status->errors()) {
    if (alarm.find("NOSPACE") != std::string::npos) co_return OverQuota(address, Effect::kReads);
  }
  if (status->quota_bytes() == 0) {
    connection->log().Warn(fmt::format(
        "etcd at {} does not tell its quota; check that --quota-backend-bytes leaves room",
        address));
  }
  if (status->quota_bytes() <= 0) co_return absl::OkStatus();

  const auto quota = static_cast<std::uint64_t>(status->quota_bytes());
  const auto used = static_cast<std::uint64_t>(status->bytes_in_use());
  const std::uint64_t stored =
      bytes + records * (kBytesPerKey + connection->layout().prefix().size());
  // Its pages are never quite full.
  const std::uint64_t needed = stored + stored / 4;
  if (used + needed <= quota) co_return absl::OkStatus();
  co_return MakeError(
      Error::kOverloaded,
      fmt::format("etcd at {} has a quota of {} bytes and uses {}, but {} more records need about "
                  "{}; raise its --quota-backend-bytes",
                  address, FormatCount(quota), FormatCount(used), FormatCount(records),
                  FormatCount(needed)));
}

Future<std::string> ServerVersion(std::shared_ptr<Connection> connection) {
  auto call = connection->Call("Maintenance/Status", "", Effect::kReads);
  const auto bytes = co_await call;
  METASTORE_CO_CHECK(bytes);
  pb::StatusReply status;
  const absl::Status parsed = Parse(*bytes, status, Effect::kReads);
  METASTORE_CO_CHECK(parsed);
  co_return status.version();
}

}  // namespace metastore::internal::etcd
