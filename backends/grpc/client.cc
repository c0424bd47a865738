#include "backends/grpc/client.h"

#include <arpa/inet.h>
#include <fmt/core.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/security/credentials.h>

#include <algorithm>
#include <cerrno>
#include <deque>
#include <fstream>
#include <map>
#include <mutex>
#include <system_error>
#include <thread>

#include "backends/grpc/library_log.h"
#include "backends/grpc/library_use.h"
#include "core/credentials.h"
#include "core/text.h"

namespace metastore::internal::rpc {
namespace {

constexpr std::size_t kReadAheadBytes = 1 << 20;
constexpr int kMaxMessageBytes = 256 << 20;
constexpr std::size_t kMaxPemBytes = 4 << 20;
constexpr std::chrono::milliseconds kConnectTimeout{5000};

// What the shared queue hands back.
struct Tag {
  virtual ~Tag() = default;
  virtual void Complete(bool ok) = 0;
};

// One step of a call that gRPC is working on. It keeps the call alive until the step is done.
struct Step final : Tag {
  void Complete(bool ok) override;

  void (Exchange::*done)(bool ok) = nullptr;
  std::shared_ptr<Exchange> exchange;
};

grpc::CompletionQueue& SharedQueue();

grpc::ByteBuffer ToBuffer(std::string bytes) {
  auto* owned = new std::string(std::move(bytes));
  const grpc::Slice slice(
      owned->data(), owned->size(), [](void* text) { delete static_cast<std::string*>(text); },
      owned);
  return {&slice, 1};
}

void MoveBytes(grpc::ByteBuffer& buffer, std::string& out) {
  std::vector<grpc::Slice> slices;
  if (!buffer.Dump(&slices).ok()) return;
  out.reserve(out.size() + buffer.Length());
  for (const grpc::Slice& slice : slices) {
    out.append(reinterpret_cast<const char*>(slice.begin()), slice.size());
  }
  buffer.Clear();
}

// gRPC aborts the process on a header that holds anything else.
bool IsPrintableAscii(std::string_view text) {
  return std::ranges::all_of(text, [](char c) { return c >= ' ' && c <= '~'; });
}

}  // namespace

// One call of any shape. The loop and the queue's thread both drive it, under its mutex.
class Exchange : public std::enable_shared_from_this<Exchange> {
 public:
  // A call with a `request` sends nothing else.
  explicit Exchange(std::optional<std::string> request) : single_request_(request.has_value()) {
    if (request) outbox_.push_back(*std::move(request));
  }

  // Before Start.
  void NoteTls(bool tls) { status_.tls = tls; }
  // Before Start: gathers all messages into one reply, in place of Read.
  Future<Reply> Gather() { return whole_.emplace().future(); }

  void Start(grpc::GenericStub& stub, const std::string& method, const CallOptions& options,
             const std::string& token) {
    const std::lock_guard lock(mutex_);
    token_ = token;
    if (!token.empty()) context_.AddMetadata("authorization", "Bearer " + token);
    for (const auto& [name, value] : options.metadata) context_.AddMetadata(name, value);
    if (options.timeout) context_.set_deadline(std::chrono::system_clock::now() + *options.timeout);
    const bool corked = options.repeatable && single_request_;
    context_.set_initial_metadata_corked(corked);
    call_ = stub.PrepareCall(&context_, method, &SharedQueue());
    if (corked) {
      call_->StartCall(nullptr);
      OnStarted(true);
    } else {
      call_->StartCall(Begin(start_, &Exchange::OnStarted));
    }
  }

  // In place of Start.
  void Refuse(Status status) {
    status_ = std::move(status);
    ended_ = true;
    Deliver();
  }

  Future<std::optional<std::string>> Read() {
    Promise<std::optional<std::string>> promise;
    auto future = promise.future();
    {
      const std::lock_guard lock(mutex_);
      reader_ = std::move(promise);
    }
    Deliver();
    return future;
  }

  void Write(std::string message) {
    const std::lock_guard lock(mutex_);
    outbox_.push_back(std::move(message));
    WriteNext();
  }

  void Cancel() {
    const std::lock_guard lock(mutex_);
    if (ended_ || cancelled_) return;
    cancelled_ = true;
    context_.TryCancel();
    ReadNext();
  }

  Status status() {
    const std::lock_guard lock(mutex_);
    return status_;
  }

  // Runs on the queue's thread.
  static void Complete(Step& step, bool ok) {
    const std::shared_ptr<Exchange> self = step.exchange;
    {
      const std::lock_guard lock(self->mutex_);
      step.exchange.reset();
      ((*self).*step.done)(ok);
    }
    self->Deliver();
  }

 private:
  Tag* Begin(Step& step, void (Exchange::*done)(bool)) {
    step.done = done;
    step.exchange = shared_from_this();
    return &step;
  }

  void OnStarted(bool ok) {
    if (!ok) return Finish();
    open_ = true;
    WriteNext();
    ReadNext();
  }

  void WriteNext() {
    if (!open_ || cancelled_ || write_failed_ || write_.exchange || outbox_.empty()) return;
    const grpc::ByteBuffer buffer = ToBuffer(std::move(outbox_.front()));
    outbox_.pop_front();
    ++status_.sent;
    grpc::WriteOptions options;
    if (single_request_) options.set_last_message();
    call_->Write(buffer, options, Begin(write_, &Exchange::OnWritten));
  }

  void OnWritten(bool ok) {
    write_failed_ = !ok;
    WriteNext();
  }

  void ReadNext() {
    if (!open_ || read_.exchange) return;
    if (unread_bytes_ >= kReadAheadBytes && !cancelled_) return;
    call_->Read(&incoming_, Begin(read_, &Exchange::OnRead));
  }

  void OnRead(bool ok) {
    if (!ok) return Finish();
    if (whole_) {
      MoveBytes(incoming_, gathered_);
    } else {
      MoveBytes(incoming_, inbox_.emplace_back());
      unread_bytes_ += inbox_.back().size() + sizeof(std::string);
    }
    ReadNext();
  }

  void Finish() {
    open_ = false;
    call_->Finish(&outcome_, Begin(finish_, &Exchange::OnFinished));
  }

  void OnFinished(bool /*ok*/) {
    ended_ = true;
    status_.code = static_cast<Code>(outcome_.error_code());
    status_.message = outcome_.error_message();
    status_.details = outcome_.error_details();
    // A server may quote the token that it refuses.
    if (!token_.empty() && status_.message.find(token_) != std::string::npos) {
      status_.message = "(a message that quotes the token)";
    }
  }

  // Completes whichever future can be, outside the mutex.
  void Deliver() {
    std::unique_lock lock(mutex_);
    if (whole_ && ended_) {
      Reply reply;
      reply.status = status_;
      reply.message = std::move(gathered_);
      auto promise = *std::exchange(whole_, std::nullopt);
      lock.unlock();
      promise.Set(std::move(reply));
    } else if (reader_ && (ended_ || !inbox_.empty())) {
      std::optional<std::string> message;
      if (!inbox_.empty()) {
        message = std::move(inbox_.front());
        inbox_.pop_front();
        unread_bytes_ -= message->size() + sizeof(std::string);
        ReadNext();
      }
      auto promise = *std::exchange(reader_, std::nullopt);
      lock.unlock();
      promise.Set(std::move(message));
    }
  }

  std::mutex mutex_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> call_;
  Step start_, write_, read_, finish_;
  const bool single_request_;
  bool open_ = false;
  bool write_failed_ = false;
  bool cancelled_ = false;
  bool ended_ = false;
  std::string token_;

  std::deque<std::string> outbox_;
  grpc::ByteBuffer incoming_;
  std::deque<std::string> inbox_;
  std::size_t unread_bytes_ = 0;
  std::optional<Promise<std::optional<std::string>>> reader_;
  std::string gathered_;
  std::optional<Promise<Reply>> whole_;
  grpc::Status outcome_;
  Status status_;
};

namespace {

void Step::Complete(bool ok) { Exchange::Complete(*this, ok); }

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

// It lasts as long as the process, which also keeps gRPC from shutting down between sessions.
// gRPC's callback API would need no thread of ours, but its pollers doze for 100 ms when idle.
grpc::CompletionQueue& SharedQueue() {
  static grpc::CompletionQueue* const shared = [] {
    auto* queue = new grpc::CompletionQueue;
    std::thread([queue] {
      void* tag = nullptr;
      bool ok = false;
      while (queue->Next(&tag, &ok)) static_cast<Tag*>(tag)->Complete(ok);
    }).detach();
    return queue;
  }();
  return *shared;
}

// Leaves `pem` empty if no file is named.
absl::Status ReadPem(std::string_view field, const std::string& path, std::string_view marker,
                     std::string& pem) {
  if (path.empty()) return absl::OkStatus();
  std::ifstream file(path, std::ios::binary);
  if (!file) {
    return MakeError(Error::kInvalidArgument,
                     fmt::format("cannot read {} {}: {}", field, Quote(path),
                                 std::generic_category().message(errno)));
  }
  pem.resize(kMaxPemBytes);
  file.read(pem.data(), static_cast<std::streamsize>(pem.size()));
  pem.resize(static_cast<std::size_t>(file.gcount()));
  if (pem.find(fmt::format("{}-----", marker)) == std::string::npos) {
    return MakeError(Error::kInvalidArgument, fmt::format("{} {} holds no {} in PEM form", field,
                                                          Quote(path), ToLower(marker)));
  }
  return absl::OkStatus();
}

bool AsksForTls(const Credentials& given) {
  return given.tls || !given.ca_file.empty() || !given.cert_file.empty();
}

absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> Security(const Credentials& given) {
  if (AsksForSasl(given)) {
    return MakeError(Error::kInvalidArgument, "only ZooKeeper takes SASL or Kerberos credentials");
  }
  if (given.cert_file.empty() != given.key_file.empty()) {
    return MakeError(Error::kInvalidArgument, "mutual TLS needs both cert_file and key_file");
  }
  if (!AsksForTls(given)) return grpc::InsecureChannelCredentials();
  grpc::SslCredentialsOptions pems;
  absl::Status read = ReadPem("ca_file", given.ca_file, "CERTIFICATE", pems.pem_root_certs);
  read.Update(ReadPem("cert_file", given.cert_file, "CERTIFICATE", pems.pem_cert_chain));
  read.Update(ReadPem("key_file", given.key_file, "PRIVATE KEY", pems.pem_private_key));
  if (!read.ok()) return read;
  return grpc::SslCredentials(pems);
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
