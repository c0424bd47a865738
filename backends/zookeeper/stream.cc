#include "backends/zookeeper/stream.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <system_error>
#include <utility>

#include "core/check.h"
#include "core/text.h"

namespace metastore::internal::zk {
namespace {

// What one turn of the loop reads, so that a flood of events cannot starve heartbeats.
constexpr std::size_t kReadBytes = 128 << 10;

// A new session goes on to tell the first of these from the rest.
constexpr std::string_view kNoHandshake =
    "closed the connection during the TLS handshake, as a server does when the port has no TLS "
    "(give its secureClientPort), it has no usable cipher, or this host has reached its "
    "maxClientCnxns, and as a proxy does with no server behind it";

bool ShouldWait() { return errno == EAGAIN || errno == EINTR || errno == EINPROGRESS; }
bool IsHangUp(int error_number) { return error_number == EPIPE || error_number == ECONNRESET; }

// A socket that has begun to connect, and does not block.
absl::StatusOr<int> Dial(const HostPort& address) {
  addrinfo hints = {};
  hints.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV;
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  const int result =
      getaddrinfo(address.host.c_str(), std::to_string(address.port).c_str(), &hints, &found);
  if (result != 0) return MakeError(Error::kUnavailable, gai_strerror(result));
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> target(found, freeaddrinfo);

  const int fd = socket(target->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  if (fd < 0) return SystemError(errno);
  const int on = 1;
  setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
  if (connect(fd, target->ai_addr, target->ai_addrlen) == 0 || ShouldWait()) return fd;
  absl::Status error = SystemError(errno);
  close(fd);
  return error;
}

}  // namespace

absl::Status SystemError(int number) {
  return MakeError(Error::kUnavailable, ToLower(std::generic_category().message(number)));
}

void Stream::Open(const Endpoint& endpoint) {
  if (state_ == State::kClosed) return;
  endpoint_ = endpoint;
  const std::shared_ptr<Certificates>& certificates = endpoint_.security.certificates;
  if (!certificates) return Prepare();
  wanted_ = std::make_shared<bool>();
  endpoint_.security.worker->Run(
      wanted_, [certificates] { return certificates->Load(); },
      [this](absl::StatusOr<TlsContext> context) {
        if (!context.ok()) return End(context.status());
        context_ = *std::move(context);
        Prepare();
      });
}

// The login gets its ticket first, so that a slow KDC leaves no session waiting on the server.
void Stream::Prepare() {
  if (!endpoint_.security.identity) return Connect();
  Login::Handlers handlers;
  handlers.on_prepared = [this] { Connect(); };
  handlers.send = [this](std::string_view frame) { Write(frame); };
  handlers.pass_on = [this](std::string_view reply) { handlers_.on_input(reply); };
  handlers.on_failure = [this](const absl::Status& cause) { End(cause); };
  login_.emplace(endpoint_, std::move(handlers));
}

void Stream::Connect() {
  const absl::StatusOr<int> dialled = Dial(endpoint_.address);
  if (!dialled.ok()) return End(dialled.status());
  socket_ = *dialled;
  if (endpoint_.security.certificates) {
    absl::StatusOr<TlsConnection> tls = TlsConnection::Start(context_, endpoint_.name, output_);
    if (!tls.ok()) return End(tls.status());
    tls_ = *std::move(tls);
    state_ = State::kShakingHands;
    Flush();
  } else {
    BecomeOpen();
  }
}

void Stream::BecomeOpen() {
  METASTORE_CHECK(!endpoint_.security.certificates || (tls_ && tls_->established()));
  state_ = State::kOpen;
  Write(std::exchange(held_, {}));
}

void Stream::Write(std::string_view bytes) {
  if (state_ == State::kClosed) return;
  if (state_ != State::kOpen) {
    held_.append(bytes);
    return;
  }
  if (!tls_) {
    output_.append(bytes);
  } else if (const absl::Status encrypted = tls_->Encrypt(bytes, output_); !encrypted.ok()) {
    return End(encrypted);
  }
  if ((events_ & POLLOUT) == 0) Flush();
}

void Stream::Flush() {
  const ssize_t sent =
      output_.empty() ? 0 : send(socket_, output_.data(), output_.size(), MSG_NOSIGNAL);
  if (sent < 0 && !ShouldWait()) {
    if (!tls_ || !IsHangUp(errno)) return OnSocketError(errno);
    // The server may have said why in an alert. Receive will find that, and then the end.
    output_.clear();
  }
  if (sent > 0) output_.erase(0, static_cast<std::size_t>(sent));

  const int events = POLLIN | (output_.empty() ? 0 : POLLOUT);
  if (std::exchange(events_, events) == events) return;
  loop_.WatchDescriptor(socket_, events, [this](int revents) {
    if ((revents & POLLOUT) != 0) Flush();
    if ((revents & ~POLLOUT) != 0) Receive();
  });
}

void Stream::Receive() {
  if (socket_ < 0) return;
  if (input_.size() < received_ + kReadBytes) input_.resize(received_ + kReadBytes);
  const ssize_t count = recv(socket_, &input_[received_], kReadBytes, 0);
  if (count < 0 && ShouldWait()) return;
  if (count <= 0) return OnSocketError(count == 0 ? EPIPE : errno);
  if (!tls_) {
    received_ += static_cast<std::size_t>(count);
    return Deliver();
  }

  const absl::Status decrypted = Decrypt(static_cast<std::size_t>(count));
  if (received_ > 0) Deliver();
  if (state_ == State::kClosed) return;
  if (!output_.empty() && (events_ & POLLOUT) == 0) Flush();
  if (!decrypted.ok()) return End(decrypted);
  if (tls_->finished()) return OnSocketError(EPIPE);
  if (state_ == State::kShakingHands && tls_->established()) BecomeOpen();
}

// Replaces the `count` bytes that follow the input with what they carry.
absl::Status Stream::Decrypt(std::size_t count) {
  std::string text;
  absl::Status status = tls_->Decrypt(std::string_view(&input_[received_], count), text, output_);
  input_.replace(received_, text.size(), text);
  received_ += text.size();
  return status;
}

void Stream::Deliver() {
  heard_ = true;
  std::string_view unread(input_.data(), received_);
  if (login_) login_->OnInput(unread);
  if (state_ != State::kClosed && (!login_ || login_->succeeded())) handlers_.on_input(unread);
  received_ = unread.size();
  if (unread.data() != input_.data()) std::memmove(input_.data(), unread.data(), received_);
  if (received_ == 0 && input_.size() > 8 * kReadBytes) std::string().swap(input_);
}

void Stream::OnSocketError(int error_number) {
  if (state_ == State::kClosed) return;
  hung_up_ = IsHangUp(error_number);
  if (!hung_up_) return End(SystemError(error_number));
  std::string_view cause = "closed the connection";
  if (login_ && !login_->succeeded()) cause = "closed the connection during the SASL login";
  if (!heard_) cause = state_ == State::kShakingHands ? kNoHandshake : kTurnedAway;
  End(MakeError(Error::kUnavailable, cause));
}

void Stream::End(const absl::Status& cause) {
  if (state_ == State::kClosed) return;
  Close();
  handlers_.on_end(cause);
}

void Stream::Close() {
  state_ = State::kClosed;
  wanted_ = nullptr;
  if (login_) login_->Stop();
  if (socket_ < 0) return;
  loop_.ForgetDescriptor(socket_);
  close(std::exchange(socket_, -1));
}

}  // namespace metastore::internal::zk
