#pragma once

#include <string>

#include "backends/zookeeper/stream.h"

namespace metastore::internal::zk {

// Carries the C client's bytes over a Stream, since Debian builds it without TLS and SASL.
//
// The C client makes its own socket, and sends its handshake as soon as that has connected. So it
// is never told the server's address. It gets that of a decoy: a loopback port that is bound but
// does not listen, to which no connection can succeed. Before it looks at the outcome, its socket
// is replaced by one end of a socket pair. The tunnel has the other end.
class Tunnel {
 public:
  explicit Tunnel(EventLoop& loop);
  ~Tunnel();
  Tunnel(const Tunnel&) = delete;
  Tunnel& operator=(const Tunnel&) = delete;

  // Call it first. Gives the address for the C client.
  absl::StatusOr<HostPort> MakeDecoy();
  // Replaces `fd`, with which the C client has begun to connect, and connects to the server.
  absl::Status Open(int fd, const Endpoint& endpoint);
  // Passes on what the server has sent, without waiting for the loop to see it.
  void CatchUp() { stream_.Receive(); }
  void Close();

  // Why the stream ended; OK until then. The C client sees the end after the last byte.
  const absl::Status& ended() const { return ended_; }
  bool turned_away() const { return stream_.turned_away(); }

 private:
  Stream::Handlers Handlers();
  void ToServer();
  void ToClient();

  EventLoop& loop_;
  Stream stream_;
  // It stays bound, so that no one else can listen on its port while the C client lives.
  int decoy_ = -1;
  int socket_ = -1;
  int events_ = 0;
  // What the socket pair has had no room for.
  std::string replies_;
  absl::Status ended_;
};

}  // namespace metastore::internal::zk
