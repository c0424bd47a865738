#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "backends/zookeeper/endpoint.h"
#include "backends/zookeeper/login.h"
#include "backends/zookeeper/tls.h"

namespace metastore::internal::zk {

// A connection to a server as a stream of bytes, under the TLS and SASL that its endpoint asks for.
// It makes every socket to ZooKeeper, except that of a C client which needs neither.
//
// With TLS, nothing that is written is sent until the server's certificate has been verified. With
// SASL, the first frame must be the handshake of a session, and its reply comes after the login.
class Stream {
 public:
  // They may close the stream, but not destroy it.
  struct Handlers {
    // It removes what it can use from the front of `unread`, and gets the rest again with more.
    absl::AnyInvocable<void(std::string_view& unread)> on_input;
    // It is called once, maybe inside a call, but not for Close. The cause omits the address.
    absl::AnyInvocable<void(const absl::Status& cause)> on_end;
  };

  Stream(EventLoop& loop, Handlers handlers) : loop_(loop), handlers_(std::move(handlers)) {}
  ~Stream() { Close(); }
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  // Call it once. Write may follow at once.
  void Open(const Endpoint& endpoint);
  void Write(std::string_view bytes);
  // Takes in what has arrived, without waiting for the loop to see it.
  void Receive();
  void Close();

  // It was the other side that ended it.
  bool hung_up() const { return hung_up_; }
  // It did so without a byte in reply.
  bool turned_away() const { return hung_up_ && !heard_; }

 private:
  enum class State { kPreparing, kShakingHands, kOpen, kClosed };

  void Prepare();
  void Connect();
  void BecomeOpen();
  void Flush();
  absl::Status Decrypt(std::size_t count);
  void Deliver();
  void OnSocketError(int error_number);
  void End(const absl::Status& cause);

  EventLoop& loop_;
  Handlers handlers_;
  Endpoint endpoint_;
  State state_ = State::kPreparing;
  // The worker's jobs are wanted while this exists.
  std::shared_ptr<bool> wanted_;
  TlsContext context_;
  std::optional<TlsConnection> tls_;
  std::optional<Login> login_;

  int socket_ = -1;
  int events_ = 0;
  // What was written before the stream was open.
  std::string held_;
  // For the socket. With TLS, only `tls_` adds to it.
  std::string output_;
  // Of which the first `received_` bytes are filled.
  std::string input_;
  std::size_t received_ = 0;
  bool heard_ = false;
  bool hung_up_ = false;
};

// An errno, as kUnavailable.
absl::Status SystemError(int number);

}  // namespace metastore::internal::zk
