#include "backends/grpc/client.h"

#include <arpa/inet.h>
#include <fmt/core.h>
#include <grpcpp/create_channel.h>

#include <algorithm>
#include <map>

#include "backends/grpc/exchange.h"
#include "backends/grpc/library_log.h"
#include "backends/grpc/library_use.h"
#include "backends/grpc/security.h"
#include "core/text.h"

namespace metastore::internal::rpc {
namespace {

constexpr int kMaxMessageBytes = 256 << 20;
constexpr std::chrono::milliseconds kConnectTimeout{5000};

// gRPC aborts the process on a header that holds anything else.
bool IsPrintableAscii(std::string_view text) {
  return std::ranges::all_of(text, [](char c) { return c >= ' ' && c <= '~'; });
}

// gRPC 1.51 never closes a connection whose server first answers after its channel was destroyed.
// So a channel that is connecting is kept until that attempt has succeeded or failed.
void Retire(const std::shared_ptr<grpc::Channel>& channel) {
  struct Lingering final : Tag {
    void Complete(bool /*ok*/) override { delete this; }
    std::shared_ptr<grpc::Channel> channel;
  };
  if (channel->GetState(/*try_to_connect=*/false) != GRPC_CHANNEL_CONNECTING) return;
  auto* lingering = new Lingering;
  lingering->channel = channel;
  const auto deadline = std::chrono::system_clock::now() + 2 * kConnectTimeout;
  channel->NotifyOnStateChange(GRPC_CHANNEL_CONNECTING, deadline, &SharedQueue(),
                               static_cast<Tag*>(lingering));
}

grpc::ChannelArguments ChannelSettings() {
  grpc::ChannelArguments settings;
  settings.SetMaxReceiveMessageSize(kMaxMessageBytes);
  settings.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  settings.SetInt(GRPC_ARG_ENABLE_CHANNELZ, 0);
  settings.SetInt(GRPC_ARG_SERVICE_CONFIG_DISABLE_RESOLUTION, 1);
  // A new session must not inherit an old one's stuck connection, or its backoff.
  settings.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  settings.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  settings.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 500);
  settings.SetInt(GRPC_ARG_MIN_RECONNECT_BACKOFF_MS, kConnectTimeout.count());  // despite its name
  settings.SetInt(GRPC_ARG_DNS_MIN_TIME_BETWEEN_RESOLUTIONS_MS, 1'000);
  // Oxia and etcd hang up on a client whose pings are less than five seconds apart.
  settings.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 10'000);
  settings.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 5'000);
  settings.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  // The environment's proxy is meant for the web, and would see tokens and passwords.
  settings.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  return settings;
}

// The channel to one server, and the calls on it.
class Connection {
 public:
  Connection(const std::string& address, const std::shared_ptr<grpc::ChannelCredentials>& security)
      // With the scheme spelled out, a host named "unix" is still a host.
      : channel_(grpc::CreateCustomChannel("dns:///" + address, security, ChannelSettings())),
        stub_(channel_) {}
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection() {
    for (const auto& call : calls_) {
      if (auto exchange = call.lock()) exchange->Cancel();
    }
    Retire(channel_);
  }

  grpc::GenericStub& stub() { return stub_; }

  void Track(Exchange& exchange) {
    if (calls_.size() >= prune_at_) {
      std::erase_if(calls_, [](const auto& call) { return call.expired(); });
      prune_at_ = 2 * calls_.size() + 16;
    }
    calls_.push_back(exchange.weak_from_this());
  }

 private:
  const std::shared_ptr<grpc::Channel> channel_;
  grpc::GenericStub stub_;
  std::vector<std::weak_ptr<Exchange>> calls_;
  std::size_t prune_at_ = 0;
};

// gRPC gives every failure to connect one code, and only its words tell them apart.
bool FailedToConnect(const Status& status, std::string_view cause) {
  return status.message.find("failed to connect") != std::string::npos &&
         status.message.find(cause) != std::string::npos;
}

bool IsRefusedHandshake(const Status& status) {
  if (!status.tls) return false;
  // In TLS 1.3 a server refuses a client's certificate after the handshake, in the first read.
  return FailedToConnect(status, "Ssl handshake failed") ||
         FailedToConnect(status, "is not in peer certificate") ||
         FailedToConnect(status, "Endpoint read failed");
}

}  // namespace

absl::Status ToError(const Status& status, std::string_view address) {
  const auto error = [&](Error kind, std::string_view what) {
    return MakeError(kind,
                     fmt::format("{} {}: {}", Printable(address), what, Printable(status.message)));
  };
  switch (status.code) {
    case Code::kOk:
      return absl::OkStatus();
    case Code::kUnavailable:
      if (IsRefusedHandshake(status)) {
        return error(Error::kUnauthenticated,
                     "failed the TLS handshake; check tls, ca_file, cert_file and key_file");
      }
      if (!status.tls && (FailedToConnect(status, "Socket closed") ||
                          FailedToConnect(status, "Endpoint read failed"))) {
        return error(Error::kUnavailable, "hung up at once; if it expects TLS, set tls or ca_file");
      }
      // So it says when it has dropped every address for want of a usable TLS setup.
      if (status.tls && status.message.starts_with("empty address list")) {
        return MakeError(Error::kInvalidArgument,
                         "cannot set up TLS: a PEM file is damaged, or key_file has a passphrase "
                         "or does not belong to cert_file");
      }
      return error(Error::kUnavailable, "is unavailable");
    case Code::kCancelled:
    case Code::kDeadlineExceeded:
    case Code::kAborted:
      return error(Error::kUnavailable, "did not answer");
    case Code::kUnauthenticated:
      return error(Error::kUnauthenticated, "refused the credentials");
    case Code::kPermissionDenied:
      return error(Error::kPermissionDenied, "denied permission");
    case Code::kInvalidArgument:
      return error(Error::kInvalidArgument, "refused the request");
    case Code::kResourceExhausted:
      return error(Error::kOverloaded, "is past a limit");
    case Code::kUnimplemented:
      return error(Error::kUnsupported, "does not speak this protocol");
    default:
      return error(Error::kInternal,
                   fmt::format("failed with gRPC status {}", static_cast<int>(status.code)));
  }
}

Stream& Stream::operator=(Stream&& other) noexcept {
  Stream replaced(std::move(other));
  exchange_.swap(replaced.exchange_);
  return *this;
}

Stream::~Stream() {
  if (exchange_) exchange_->Cancel();
}

Future<std::optional<std::string>> Stream::Read() { return exchange_->Read(); }
void Stream::Write(std::string message) { exchange_->Write(std::move(message)); }
void Stream::Cancel() { exchange_->Cancel(); }
Status Stream::status() const { return exchange_->status(); }

struct Client::State {
  Subscription logging;
  std::shared_ptr<grpc::ChannelCredentials> security;
  bool tls = false;
  std::string token;
  std::map<std::string, Connection> connections;
  bool closed = false;
};

absl::StatusOr<std::unique_ptr<Client>> Client::Make(const Credentials& credentials,
                                                     const Log& log) {
  absl::Status usable = UseLibrary();
  if (!usable.ok()) return usable;
  auto state = std::make_unique<State>();
  state->logging = FollowLibraryLog(log);
  SharedQueue();
  state->token = Trim(credentials.token);
  if (!IsPrintableAscii(state->token)) {
    return MakeError(Error::kInvalidArgument, "the token must be one line of printable ASCII");
  }
  auto security = Security(credentials);
  if (!security.ok()) return security.status();
  state->security = *std::move(security);
  state->tls = AsksForTls(credentials);
  return std::unique_ptr<Client>(new Client(std::move(state)));
}

Client::Client(std::unique_ptr<State> state) : state_(std::move(state)) {}
Client::~Client() = default;

Future<Reply> Client::Call(const std::string& address, const std::string& method,
                           std::string request, const CallOptions& options) {
  auto exchange = std::make_shared<Exchange>(std::move(request));
  Future<Reply> reply = exchange->Gather();
  Start(*exchange, address, method, options);
  return reply;
}

Stream Client::Listen(const std::string& address, const std::string& method, std::string request,
                      const CallOptions& options) {
  auto exchange = std::make_shared<Exchange>(std::move(request));
  Start(*exchange, address, method, options);
  return Stream(std::move(exchange));
}

Stream Client::Open(const std::string& address, const std::string& method,
                    const CallOptions& options) {
  auto exchange = std::make_shared<Exchange>(std::nullopt);
  Start(*exchange, address, method, options);
  return Stream(std::move(exchange));
}

void Client::Start(Exchange& exchange, const std::string& address, const std::string& method,
                   const CallOptions& options) {
  if (state_->closed) return exchange.Refuse({Code::kCancelled, "the client is closed"});
  for (const auto& [name, value] : options.metadata) {
    if (!IsPrintableAscii(value)) {
      return exchange.Refuse(
          {Code::kInvalidArgument, fmt::format("the header {} is not printable ASCII", name)});
    }
  }
  Connection& connection =
      state_->connections.try_emplace(address, address, state_->security).first->second;
  connection.Track(exchange);
  exchange.NoteTls(state_->tls);
  exchange.Start(connection.stub(), method, options, state_->token);
}

void Client::Disconnect(const std::string& address) { state_->connections.erase(address); }

void Client::Close() {
  state_->closed = true;
  state_->connections.clear();
}

absl::Status NormalizeTls(Url& url) {
  const auto tls = url.parameters.find("tls");
  if (tls == url.parameters.end()) return absl::OkStatus();
  tls->second = ToLower(tls->second);
  if (tls->second == "false") {
    url.parameters.erase(tls);
  } else if (tls->second != "true") {
    return MakeError(Error::kInvalidArgument, "tls must be true or false");
  }
  return absl::OkStatus();
}

bool IsLoopback(std::string_view address) {
  const std::string host = ToLower(address.substr(0, address.rfind(':')));
  in_addr ipv4{};
  if (inet_pton(AF_INET, host.c_str(), &ipv4) == 1) return ntohl(ipv4.s_addr) >> 24 == 127;
  return host == "localhost" || host == "[::1]";
}

}  // namespace metastore::internal::rpc
