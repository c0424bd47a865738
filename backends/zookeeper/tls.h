// TLS by OpenSSL, without sockets: bytes go in, and bytes come out.
#pragma once

#include <metastore/log.h>

#include <absl/status/statusor.h>

#include <atomic>
#include <memory>
#include <string>
#include <string_view>

#include "backends/zookeeper/syntax.h"

struct ssl_ctx_st;
struct ssl_st;

namespace metastore::internal::zk {

using TlsContext = std::shared_ptr<ssl_ctx_st>;

// The certificates and key of one session. Only its Worker may load them.
class Certificates {
 public:
  Certificates(TlsFiles files, Log log) : files_(std::move(files)), log_(std::move(log)) {}

  // Reads the files, so that each new connection uses what they hold by then. Files are replaced
  // one at a time, so if they are unusable now, this gives what they held when they last worked.
  //   kInvalidArgument: they never have.
  absl::StatusOr<TlsContext> Load();
  // At most the length of the loaded certificate's subject, as a server spells it; 0 without one.
  std::size_t subject_bytes() const { return subject_bytes_; }

 private:
  absl::Status Reload();

  const TlsFiles files_;
  const Log log_;
  std::string loaded_;  // a hash of the files from which `context_` was made
  TlsContext context_;
  std::atomic<std::size_t> subject_bytes_ = 0;
};

// The client's side of one connection. Each call appends what must be sent to `records`.
//
// Errors read as what the server did. They are kUnauthenticated if either side has refused the
// other's certificate or terms, and otherwise kUnavailable.
class TlsConnection {
 public:
  // Begins the handshake. The server's certificate must be for `host`, a name or an address.
  static absl::StatusOr<TlsConnection> Start(const TlsContext& context, std::string host,
                                             std::string& records);

  // The handshake is complete, and the server is the one that was asked for.
  bool established() const;
  // The server has said that it will send no more.
  bool finished() const;

  // Takes `received` from the server, and appends what it carries to `text`, even on an error.
  absl::Status Decrypt(std::string_view received, std::string& text, std::string& records);
  // Only once it is established.
  absl::Status Encrypt(std::string_view text, std::string& records);

 private:
  TlsConnection(ssl_st* ssl, std::string host);
  absl::Status Conclude(int result, std::string& records) const;

  std::unique_ptr<ssl_st, void (*)(ssl_st*)> ssl_;
  std::string host_;
};

}  // namespace metastore::internal::zk
