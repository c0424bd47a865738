#include "server/transport.h"

#include <fmt/core.h>
#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

namespace metastore::internal::server {
namespace {

constexpr int kAcceptors = 16;
constexpr int kMaxCalls = 20'000;
constexpr int kMaxMessageBytes = 64 << 20;
// For the messages that calls hold, and as much again for gRPC's own buffers.
constexpr std::size_t kMaxHeldBytes = std::size_t{256} << 20;
// Smaller messages always pass, so that sessions survive a flood.
constexpr std::size_t kSmallMessageBytes = 4 << 10;
// Like Oxia, the server drops a client that pings more often.
constexpr int kMinPingIntervalMs = 5000;

// What the calls of one server have in use. The count of calls is thread-safe.
class Usage {
 public:
  void AddCall() {
    const std::lock_guard lock(mutex_);
    ++calls_;
  }
  void RemoveCall() {
    const std::lock_guard lock(mutex_);
    if (--calls_ == 0) idle_.notify_all();
  }
  bool HasTooManyCalls() {
    const std::lock_guard lock(mutex_);
    return calls_ > kMaxCalls;
  }
  void WaitForNoCalls() {
    std::unique_lock lock(mutex_);
    idle_.wait(lock, [this] { return calls_ == 0; });
  }

  // Changes what `held` counts to `bytes`.
  absl::Status Hold(std::size_t& held, std::size_t bytes) {
    bytes_ -= std::exchange(held, 0);
    if (bytes > kSmallMessageBytes && bytes_ + bytes > kMaxHeldBytes) {
      return absl::ResourceExhaustedError("the server holds too many messages; try again later");
    }
    held = bytes;
    bytes_ += bytes;
    return absl::OkStatus();
  }
  void Release(std::size_t& held) { bytes_ -= std::exchange(held, 0); }

 private:
  std::mutex mutex_;
  std::condition_variable idle_;
  int calls_ = 0;
  std::size_t bytes_ = 0;
};

// One operation at a time on the completion queue. Its tag is the promise.
class Operation {
 public:
  template <typename Begin>
  Future<bool> Start(Begin begin) {
    promise_ = Promise<bool>();
    Future<bool> future = promise_.future();
    begin(static_cast<void*>(&promise_));
    return future;
  }

  static void Complete(void* tag, bool ok) { static_cast<Promise<bool>*>(tag)->Set(ok); }

 private:
  Promise<bool> promise_;
};

grpc::ByteBuffer ToBuffer(const std::string& message) {
  const grpc::Slice slice(message);
  return {&slice, 1};
}

// Counts a call until all its other members are gone.
class Counted {
 public:
  explicit Counted(Usage& usage) : usage_(usage) { usage_.AddCall(); }
  ~Counted() { usage_.RemoveCall(); }
  Counted(const Counted&) = delete;
  Counted& operator=(const Counted&) = delete;

 private:
  Usage& usage_;
};

class GrpcCall final : public Call, public std::enable_shared_from_this<GrpcCall> {
 public:
  GrpcCall(EventLoop& loop, Usage& usage) : counted_(usage), usage_(usage), wakeup_(loop) {}
  ~GrpcCall() override {
    usage_.Release(read_bytes_);
    usage_.Release(write_bytes_);
  }

  // False if the server is stopping.
  Future<bool> Accept(grpc::AsyncGenericService& service, grpc::ServerCompletionQueue& queue) {
    ending_ = end_.Start([this](void* tag) { context_.AsyncNotifyWhenDone(tag); });
    return read_.Start(
        [&](void* tag) { service.RequestCall(&context_, &stream_, &queue, &queue, tag); });
  }

  // Runs an accepted call to its end.
  Background Serve(const Transport::Handler* handler) {
    const auto self = shared_from_this();
    ending_->OnReady([self](const Result<bool>& /*ok*/) {
      self->ended_ = true;
      self->wakeup_.Notify();
    });
    Result<rpc::Status> status = rpc::Status(rpc::Code::kResourceExhausted,
                                             "the server has too many calls; try again later");
    if (!usage_.HasTooManyCalls()) {
      Future<rpc::Status> handling = (*handler)(self);
      status = co_await handling;
    }
    if (!status.ok()) status = rpc::Status(rpc::Code::kInternal, MessageOf(status.status()));
    Future<bool> finishing = Finish(*status);
    const Result<bool> finished = co_await finishing;
  }

  const std::string& method() const override { return context_.method(); }
  const std::string& authority() const override { return context_.host(); }

  std::optional<std::string> Header(const std::string& name) const override {
    const auto found = context_.client_metadata().find(name);
    if (found == context_.client_metadata().end()) return std::nullopt;
    return std::string(found->second.data(), found->second.size());
  }

  Future<std::string> Read() override {
    const auto self = shared_from_this();
    usage_.Release(read_bytes_);
    Future<bool> reading = read_.Start([this](void* tag) { stream_.Read(&incoming_, tag); });
    const Result<bool> read = co_await reading;
    std::vector<grpc::Slice> slices;
    if (!read.value_or(false) || !incoming_.Dump(&slices).ok()) {
      co_return absl::OutOfRangeError("the call has no more messages");
    }
    const absl::Status held = usage_.Hold(read_bytes_, incoming_.Length());
    incoming_.Clear();
    METASTORE_CO_CHECK(held);
    std::string message;
    message.reserve(read_bytes_);
    for (const grpc::Slice& slice : slices) {
      message.append(reinterpret_cast<const char*>(slice.begin()), slice.size());
    }
    co_return std::move(message);
  }

  Future<void> Write(std::string message) override {
    const auto self = shared_from_this();
    const absl::Status held = usage_.Hold(write_bytes_, message.size());
    METASTORE_CO_CHECK(held);
    Future<bool> writing = write_.Start([&](void* tag) { stream_.Write(ToBuffer(message), tag); });
    std::string().swap(message);
    const Result<bool> written = co_await writing;
    usage_.Release(write_bytes_);
    if (!written.value_or(false)) co_return absl::CancelledError("the client has gone");
    co_return absl::OkStatus();
  }

  absl::Status WriteLast(std::string message) override {
    absl::Status held = usage_.Hold(write_bytes_, message.size());
    if (held.ok()) last_ = ToBuffer(message);
    return held;
  }

  bool ended() const override { return ended_; }
  Signal& wakeup() override { return wakeup_; }

 private:
  Future<bool> Finish(const rpc::Status& status) {
    const grpc::Status ending(static_cast<grpc::StatusCode>(status.code), status.message,
                              status.details);
    return write_.Start([&](void* tag) {
      if (status.ok() && last_.Valid()) {
        stream_.WriteAndFinish(last_, grpc::WriteOptions(), ending, tag);
      } else {
        stream_.Finish(ending, tag);
      }
    });
  }

  const Counted counted_;
  Usage& usage_;
  grpc::GenericServerContext context_;
  grpc::GenericServerAsyncReaderWriter stream_{&context_};
  Operation read_;
  Operation write_;
  Operation end_;
  std::optional<Future<bool>> ending_;
  grpc::ByteBuffer incoming_;
  grpc::ByteBuffer last_;
  std::size_t read_bytes_ = 0;
  std::size_t write_bytes_ = 0;
  Signal wakeup_;
  bool ended_ = false;
};

class GrpcTransport final : public Transport {
 public:
  GrpcTransport(std::shared_ptr<EventLoop> loop, Handler handler)
      : loop_(std::move(loop)), handler_(std::move(handler)) {}

  ~GrpcTransport() override {
    if (server_) {
      server_->Shutdown(std::chrono::system_clock::now());
      usage_.WaitForNoCalls();
    }
    queue_->Shutdown();
    poller_.join();
    server_.reset();
  }

  bool Start(const std::string& address) {
    grpc::ServerBuilder builder;
    builder.AddListeningPort(address, grpc::InsecureServerCredentials(), &port_);
    builder.RegisterAsyncGenericService(&service_);
    builder.SetMaxReceiveMessageSize(kMaxMessageBytes);
    builder.SetResourceQuota(grpc::ResourceQuota().Resize(kMaxHeldBytes));
    // Otherwise two servers would share one port, and its clients.
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
    builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, kMaxCalls / 4);
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
    builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
                               kMinPingIntervalMs);
    queue_ = builder.AddCompletionQueue();
    server_ = builder.BuildAndStart();
    poller_ = std::thread([this] {
      void* tag = nullptr;
      bool ok = false;
      while (queue_->Next(&tag, &ok)) Operation::Complete(tag, ok);
    });
    if (!server_) return false;
    for (int i = 0; i < kAcceptors; ++i) {
      loop_->Post([this, counted = std::make_unique<Counted>(usage_)]() mutable {
        AcceptUntilStopped(std::move(counted));
      });
    }
    return true;
  }

  int port() const override { return port_; }

 private:
  // It counts as a call itself, so that the destructor waits for it.
  Background AcceptUntilStopped([[maybe_unused]] std::unique_ptr<Counted> counted) {
    while (true) {
      const auto call = std::make_shared<GrpcCall>(*loop_, usage_);
      Future<bool> accepting = call->Accept(service_, *queue_);
      const Result<bool> accepted = co_await accepting;
      if (!accepted.value_or(false)) co_return;
      call->Serve(&handler_);
    }
  }

  const std::shared_ptr<EventLoop> loop_;
  const Handler handler_;
  Usage usage_;
  grpc::AsyncGenericService service_;
  std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  std::unique_ptr<grpc::Server> server_;
  std::thread poller_;
  int port_ = 0;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Transport>> Transport::Listen(const std::string& address,
                                                             std::shared_ptr<EventLoop> loop,
                                                             Handler handler) {
  auto transport = std::make_unique<GrpcTransport>(std::move(loop), std::move(handler));
  if (transport->Start(address)) return transport;
  return MakeError(Error::kUnavailable,
                   fmt::format("cannot listen on {}: it is in use, or is not an address of this "
                               "machine; choose another",
                               address));
}

}  // namespace metastore::internal::server
