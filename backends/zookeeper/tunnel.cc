#include "backends/zookeeper/tunnel.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <utility>

namespace metastore::internal::zk {

Tunnel::Tunnel(EventLoop& loop) : loop_(loop), stream_(loop, Handlers()) {}

Tunnel::~Tunnel() { Close(); }

Stream::Handlers Tunnel::Handlers() {
  Stream::Handlers handlers;
  handlers.on_input = [this](std::string_view& unread) {
    replies_.append(unread);
    unread.remove_prefix(unread.size());
    ToClient();
  };
  handlers.on_end = [this](const absl::Status& cause) {
    ended_ = cause;
    ToClient();
  };
  return handlers;
}

absl::StatusOr<HostPort> Tunnel::MakeDecoy() {
  sockaddr_in address = {};
  address.sin_family = AF_INET;
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t size = sizeof(address);
  decoy_ = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (decoy_ < 0 || bind(decoy_, generic, size) != 0 || getsockname(decoy_, generic, &size) != 0) {
    return Annotate(SystemError(errno), "TLS and SASL need a port on 127.0.0.1");
  }
  return HostPort{"127.0.0.1", ntohs(address.sin_port)};
}

absl::Status Tunnel::Open(int fd, const Endpoint& endpoint) {
  std::array<int, 2> ends = {};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    return SystemError(errno);
  }
  socket_ = ends[0];
  absl::Status status = dup3(ends[1], fd, O_CLOEXEC) < 0 ? SystemError(errno) : absl::OkStatus();
  close(ends[1]);
  if (!status.ok()) return status;
  ToClient();
  stream_.Open(endpoint);
  return absl::OkStatus();
}

void Tunnel::ToServer() {
  std::array<char, 64 << 10> requests;
  const ssize_t count = recv(socket_, requests.data(), requests.size(), 0);
  if (count > 0) return stream_.Write({requests.data(), static_cast<std::size_t>(count)});
  if (count == 0 || (errno != EAGAIN && errno != EINTR)) Close();
}

void Tunnel::ToClient() {
  if (socket_ < 0) return;
  // If this fails, the C client has gone, which ToServer will find.
  const ssize_t sent =
      replies_.empty() ? 0 : send(socket_, replies_.data(), replies_.size(), MSG_NOSIGNAL);
  if (sent > 0) replies_.erase(0, static_cast<std::size_t>(sent));
  if (replies_.empty() && !ended_.ok()) shutdown(socket_, SHUT_WR);

  const int events = POLLIN | (replies_.empty() ? 0 : POLLOUT);
  if (std::exchange(events_, events) == events) return;
  loop_.WatchDescriptor(socket_, events, [this](int revents) {
    if ((revents & POLLOUT) != 0) ToClient();
    if ((revents & ~POLLOUT) != 0) ToServer();
  });
}

void Tunnel::Close() {
  stream_.Close();
  if (decoy_ >= 0) close(std::exchange(decoy_, -1));
  if (socket_ < 0) return;
  loop_.ForgetDescriptor(socket_);
  close(std::exchange(socket_, -1));
}

}  // namespace metastore::internal::zk
