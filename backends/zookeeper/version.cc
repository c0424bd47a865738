#include "backends/zookeeper/version.h"

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <metastore/subscription.h>

#include <array>

#include "backends/zookeeper/side_connection.h"

namespace metastore::internal::zk {
namespace {

Future<void> AwaitSocket(EventLoop& loop, int fd, int events, Time deadline) {
  Signal ready(loop);
  loop.WatchDescriptor(fd, events, [&ready](int /*revents*/) { ready.Notify(); });
  const absl::Status status = co_await ready.Wait(deadline);
  loop.ForgetDescriptor(fd);
  co_return status;
}

}  // namespace

std::string ParseServerVersion(std::string_view reply) {
  constexpr std::string_view kLead = "Zookeeper version: ";
  const std::size_t lead = reply.find(kLead);
  if (lead == std::string_view::npos) return "";
  reply.remove_prefix(lead + kLead.size());
  return std::string(reply.substr(0, reply.find_first_not_of("0123456789.")));
}

Future<std::string> AskServerVersion(std::shared_ptr<EventLoop> loop, HostPort address) {
  constexpr std::string_view kCommand = "srvr";
  const Time deadline = loop->Now() + std::chrono::seconds(2);
  const absl::StatusOr<int> dialled = Dial(address);
  METASTORE_CO_CHECK(dialled);
  const int fd = *dialled;
  const Subscription closing([fd] { close(fd); });

  const absl::Status connected = co_await AwaitSocket(*loop, fd, POLLOUT, deadline);
  METASTORE_CO_CHECK(connected);
  if (send(fd, kCommand.data(), kCommand.size(), MSG_NOSIGNAL) < 0) co_return std::string();
  // The server hangs up after its reply. The version is in the first lines.
  std::array<char, 1024> reply{};
  std::size_t size = 0;
  while (size < reply.size()) {
    const absl::Status readable = co_await AwaitSocket(*loop, fd, POLLIN, deadline);
    METASTORE_CO_CHECK(readable);
    const ssize_t received = recv(fd, reply.data() + size, reply.size() - size, 0);
    if (received <= 0) break;
    size += received;
  }
  co_return ParseServerVersion(std::string_view(reply.data(), size));
}

}  // namespace metastore::internal::zk
