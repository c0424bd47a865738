#include "server/server.h"

#include <metastore/url.h>

#include <fmt/core.h>

#include <future>
#include <mutex>
#include <utility>

#include "backends/grpc/library_log.h"
#include "backends/rocksdb/folder.h"
#include "backends/rocksdb/reserve.h"
#include "core/text.h"
#include "server/service.h"

namespace metastore::internal::server {
namespace {

absl::StatusOr<Folder> OpenData(const std::string& path) {
  if (path.empty()) return Folder{std::make_unique<NoJournal>(), {}};
#ifdef METASTORE_WITH_ROCKSDB
  return OpenFolder(path, /*sync=*/true);
#else
  return MakeError(Error::kUnsupported,
                   "this build has no RocksDB, so it cannot keep data in a folder");
#endif
}

ServerOptions WithDiskCheck(ServerOptions options) {
#ifdef METASTORE_WITH_ROCKSDB
  if (!options.check_room && !options.data.empty()) {
    options.check_room = std::bind_front(&DiskReserve::CheckRoom, DiskReserve(options.data));
  }
#endif
  return options;
}

class RunningServer final : public Server {
 public:
  ~RunningServer() override { Stop(); }

  absl::Status Run(const ServerOptions& options, HostPort listen, Folder folder) {
    logging_ = rpc::FollowLibraryLog(options.log);
    journal_ = std::move(folder.journal);
    absl::Status loaded;
    OnLoop([&] {
      node_ = std::make_unique<Node>(WithDiskCheck(options), *loop_, *journal_);
      loaded = node_->Load(std::move(folder.contents));
    });
    if (!loaded.ok()) return Annotate(loaded, Printable(options.data));

    auto transport = Transport::Listen(
        listen.ToString(), loop_,
        [this](std::shared_ptr<Call> call) { return Answer(node_.get(), std::move(call)); });
    if (!transport.ok()) return transport.status();
    transport_ = *std::move(transport);
    listen.port = static_cast<std::uint16_t>(transport_->port());
    address_ = listen.ToString();
    return absl::OkStatus();
  }

  const std::string& address() const override { return address_; }

  ServerStats Stats() override {
    ServerStats stats;
    OnLoop([&] {
      if (node_) stats = node_->Stats();
    });
    return stats;
  }

  void Stop() override {
    std::call_once(stopped_, [this] {
      transport_.reset();
      OnLoop([this] { node_.reset(); });
      journal_.reset();
    });
  }

 private:
  void OnLoop(Task task) {
    std::packaged_task<void()> packaged(std::move(task));
    std::future<void> done = packaged.get_future();
    loop_->Post(std::move(packaged));
    done.get();
  }

  Subscription logging_;
  const std::shared_ptr<EventLoop> loop_ = NewEventLoop();
  std::unique_ptr<Journal> journal_;
  std::unique_ptr<Node> node_;
  std::unique_ptr<Transport> transport_;
  std::string address_;
  std::once_flag stopped_;
};

}  // namespace

absl::StatusOr<HostPort> ParseListen(std::string_view listen) {
  const std::string_view text = Trim(listen);
  const std::size_t colon = text.rfind(':');
  std::string_view host = text.substr(0, colon);
  const std::string_view port = colon == std::string_view::npos ? "" : text.substr(colon + 1);
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  if (bracketed) host = host.substr(1, host.size() - 2);

  const auto number = ParseNumber<std::uint16_t>(port);
  const HostPort address{ToLower(host), number.value_or(0)};
  // This also keeps out gRPC's other kinds of address, such as "unix:".
  const std::string_view allowed =
      bracketed ? "0123456789abcdef:." : "0123456789abcdefghijklmnopqrstuvwxyz.-_";
  if (number && !host.empty() && address.host != "unix" &&
      address.host.find_first_not_of(allowed) == std::string::npos) {
    return address;
  }
  return MakeError(Error::kInvalidArgument,
                   fmt::format("cannot listen on {}: give a host and a port, as in 127.0.0.1:6648",
                               Quote(listen)));
}

absl::StatusOr<std::unique_ptr<Server>> Server::Start(const ServerOptions& options) {
  const absl::StatusOr<HostPort> listen = ParseListen(options.listen);
  if (!listen.ok()) return listen.status();
  if (const int shards = options.shards.value_or(1); shards < 1 || shards > kMaxShards) {
    return MakeError(Error::kInvalidArgument,
                     fmt::format("cannot have {} shards: choose 1 to {}", shards, kMaxShards));
  }
  absl::StatusOr<Folder> folder = OpenData(options.data);
  if (!folder.ok()) return folder.status();

  auto server = std::make_unique<RunningServer>();
  if (absl::Status ran = server->Run(options, *listen, *std::move(folder)); !ran.ok()) return ran;
  if (!rpc::IsLoopback(server->address())) {
    options.log.Warn(
        fmt::format("{} is beyond loopback, and this server has no TLS or "
                    "authentication: whoever reaches it can read and change all data",
                    server->address()));
  }
  return server;
}

}  // namespace metastore::internal::server
