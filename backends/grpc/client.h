// gRPC calls by method name over serialized messages, without gRPC's headers.
//
// Use everything here on one event loop. The futures complete from a thread that all clients
// share, so whatever awaits them resumes on the loop. They never fail: a call's error is a Status.
#pragma once

#include <metastore/future.h>
#include <metastore/log.h>
#include <metastore/options.h>
#include <metastore/url.h>

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace metastore::internal::rpc {

// gRPC's status codes. A server may send other numbers too.
enum class Code : int {
  kOk = 0,
  kCancelled = 1,
  kUnknown = 2,
  kInvalidArgument = 3,
  kDeadlineExceeded = 4,
  kNotFound = 5,
  kAlreadyExists = 6,
  kPermissionDenied = 7,
  kResourceExhausted = 8,
  kFailedPrecondition = 9,
  kAborted = 10,
  kOutOfRange = 11,
  kUnimplemented = 12,
  kInternal = 13,
  kUnavailable = 14,
  kDataLoss = 15,
  kUnauthenticated = 16,
};

// How a call ended.
struct Status {
  Status() = default;
  Status(Code status_code, std::string text) : code(status_code), message(std::move(text)) {}

  bool ok() const { return code == Code::kOk; }

  Code code = Code::kOk;
  std::string message;
  // A serialized google.rpc.Status, if the server sent one.
  std::string details;
  // How many of the call's messages may have reached the server. The rest surely did not.
  std::size_t sent = 0;
  // Whether the client that made the call uses TLS.
  bool tls = false;
};

// The error for a failed call to `address`, by its code alone. A TLS handshake that was refused
// gives kUnauthenticated. A broken connection gives kUnavailable: for a write, look at `sent` too.
absl::Status ToError(const Status& status, std::string_view address);

struct Reply {
  Reply() = default;

  Status status;
  // All that the server sent, end to end. Parsed as one message, their repeated fields add up.
  std::string message;
};

struct CallOptions {
  CallOptions() = default;

  // Names in lower case, and values in printable ASCII.
  std::vector<std::pair<std::string, std::string>> metadata;
  std::optional<Duration> timeout;
  // The request is safe to repeat, so it leaves together with the headers. That saves a packet,
  // but Status::sent then counts it even if there was no connection.
  bool repeatable = false;
};

class Exchange;

// An open call. Destroying the handle cancels it.
class Stream {
 public:
  Stream(Stream&&) noexcept = default;
  Stream& operator=(Stream&& other) noexcept;
  ~Stream();

  // The next message, or nullopt once the call has ended. One Read is open at a time. The server
  // is held back while a megabyte or so waits unread.
  Future<std::optional<std::string>> Read();
  // Queues a message, for a stream from Client::Open. The caller bounds how many are unanswered.
  void Write(std::string message);
  // Ends the call soon, with kCancelled unless it has ended already.
  void Cancel();
  // Valid once Read has given nullopt, except that `sent` always is.
  Status status() const;

 private:
  friend class Client;
  explicit Stream(std::shared_ptr<Exchange> exchange) : exchange_(std::move(exchange)) {}

  std::shared_ptr<Exchange> exchange_;
};

// Connections to the servers of one system, each made when it is first used and again whenever it
// breaks. A call to a server that refuses connections fails at once. One that goes silent is
// dropped after about 15 seconds. gRPC never repeats a call.
//
// An `address` is "host:port", and a `method` is "/package.Service/Method".
class Client {
 public:
  // Uses the TLS fields of `credentials`, and sends its `token` as a bearer token.
  //   kInvalidArgument: a file cannot be read or is not PEM, or the token is not printable.
  static absl::StatusOr<std::unique_ptr<Client>> Make(const Credentials& credentials,
                                                      const Log& log = Log());
  ~Client();

  // Sends one request and waits for the end of the call: for unary methods and short streams.
  Future<Reply> Call(const std::string& address, const std::string& method, std::string request,
                     const CallOptions& options);
  // Sends one request and reads a stream.
  Stream Listen(const std::string& address, const std::string& method, std::string request,
                const CallOptions& options);
  // Opens a stream in both directions.
  Stream Open(const std::string& address, const std::string& method, const CallOptions& options);

  // Cancels the calls to `address`. The next one makes a new connection.
  void Disconnect(const std::string& address);
  // Cancels every call, and every later one. The destructor does so too.
  void Close();

 private:
  struct State;
  explicit Client(std::unique_ptr<State> state);
  void Start(Exchange& exchange, const std::string& address, const std::string& method,
             const CallOptions& options);

  std::unique_ptr<State> state_;
};

// For Scheme::normalize. Leaves the parameter "tls" either "true" or absent.
absl::Status NormalizeTls(Url& url);

// Whether "host:port" names this machine's loopback interface.
bool IsLoopback(std::string_view address);

}  // namespace metastore::internal::rpc
