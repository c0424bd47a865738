#include "backends/zookeeper/reader.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "core/path.h"

namespace metastore::internal::zk {
namespace {

// The server builds a reply whole in memory, and cannot be told to stop at a size.
constexpr std::size_t kReplyBytes = 4 << 20;
constexpr std::size_t kMaxWindow = 256;

// As many of `paths`, from the first, as one request may ask for.
std::span<const std::string> FirstRequest(std::span<const std::string> paths, std::size_t window) {
  constexpr std::size_t kFraming = 16;
  std::size_t count = 0;
  for (std::size_t bytes = 0; count < std::min(paths.size(), window); ++count) {
    bytes += paths[count].size() + kFraming;
    if (count > 0 && bytes > kBatchBytes) break;
  }
  return paths.first(count);
}

}  // namespace

Reader::Reader(const BackendContext& context, std::shared_ptr<Session> session)
    : loop_(context.loop),
      log_(context.log),
      chroot_(context.url.path),
      listener_(context.listener),
      session_(std::move(session)),
      wake_(*loop_) {}

void Reader::OnConnectionChanged() {
  if (side_) side_->Close();
  wake_.Notify();
}

void Reader::Stop(absl::Status cause) {
  stopped_.Update(std::move(cause));
  OnConnectionChanged();
  for (auto& [path, armed] : std::exchange(watches_, {})) armed->Set(stopped_);
  for (Promise<void>& waiter : std::exchange(awaiting_ready_, {})) waiter.Set(stopped_);
}

Future<void> Reader::Run() {
  const auto self = shared_from_this();
  Backoff backoff(std::chrono::milliseconds(50), std::chrono::seconds(2));
  Time next_try;
  while (stopped_.ok()) {
    const auto connection = session_->connection();
    if (!connection.ok() || loop_->Now() < next_try) {
      const Time until = connection.ok() ? next_try : Time::max();
      (co_await wake_.Wait(until)).IgnoreError();
      continue;
    }
    const absl::Status attached = co_await Attach((*connection)->address());
    if (attached.ok()) backoff.Reset();
    while (attached.ok() && side_->ended().ok()) (co_await wake_.Wait()).IgnoreError();
    side_->Close();

    if (ErrorOf(attached) == Error::kUnsupported) Stop(attached);
    if (stopped_.ok() && (*connection)->ended().ok()) {
      log_.Warn("watches wait for a second connection to ZooKeeper: " + MessageOf(side_->ended()));
      next_try = loop_->Now() + backoff.Next(*loop_);
    }
  }
  co_return absl::OkStatus();
}

Future<void> Reader::Attach(HostPort address) {
  const auto side = std::make_shared<SideConnection>(
      *loop_, [this](EventType type, std::string_view path) { OnChange(type, path); },
      [this] {
        behind_ = behind_ || (ready_ && !same_server_);
        ready_ = false;
        wake_.Notify();
      });
  side_ = side;
  const absl::Status opened =
      co_await side->Open(address, session_->timeout(), session_->access().digest);
  METASTORE_CO_CHECK(opened);

  std::vector<Future<void>> steps;
  bool missed = false;
  for (const auto& [path, armed] : watches_) {
    if (armed->pending()) continue;
    steps.push_back(side->Watch(path));
    missed = true;
  }
  steps.push_back(side->Watch(kConfigPath));
  steps.push_back(ReadConfig(side));
  const absl::Status set_up = co_await AllOf(std::move(steps));
  METASTORE_CO_CHECK(set_up);
  METASTORE_CO_CHECK(side->ended());

  ready_ = true;
  same_server_ = session_->SharesServerWith(side->session());
  behind_ = !same_server_;
  for (const auto& [path, armed] : std::map(watches_)) {
    if (armed->pending()) Arm(path, armed);
  }
  if (missed) Report(EventType::kResync, "/");
  for (Promise<void>& waiter : std::exchange(awaiting_ready_, {})) waiter.Set(absl::OkStatus());
  co_return absl::OkStatus();
}

Future<void> Reader::ReadConfig(std::shared_ptr<SideConnection> side) {
  const auto session = session_;
  const std::string path(kConfigPath);
  const Result<std::vector<Node>> config = co_await side->Read(Query::kData, std::span(&path, 1));
  if (config.ok()) session->OnConfig(config->front());
  co_return config.status();
}

Future<std::vector<Node>> Reader::Read(Query query, std::vector<std::string> paths, bool fresh) {
  const auto self = shared_from_this();
  // A standalone server is never behind.
  bool catch_up = fresh && !session_->standalone();
  std::vector<Node> nodes;
  while (nodes.size() < paths.size()) {
    const auto connection = session_->connection();
    METASTORE_CO_CHECK(connection);
    // The side connection has no writes for a read to queue behind.
    std::shared_ptr<Channel> channel = *connection;
    if (ready_) channel = side_;

    Future<void> barrier =
        catch_up || behind_ ? channel->Barrier() : Future<void>::Ready(absl::OkStatus());
    catch_up = behind_ = false;
    const std::size_t window = query == Query::kData ? window_ : kMaxWindow;
    Future<std::vector<Node>> reading =
        channel->Read(query, FirstRequest(std::span(paths).subspan(nodes.size()), window));
    const absl::Status caught_up = co_await barrier;
    behind_ = behind_ || !caught_up.ok();
    METASTORE_CO_CHECK(caught_up);
    Result<std::vector<Node>> read = co_await reading;
    METASTORE_CO_CHECK(read);
    if (query == Query::kData) Adapt(*read);
    if (read->size() == paths.size()) co_return std::move(read);
    nodes.reserve(paths.size());
    std::move(read->begin(), read->end(), std::back_inserter(nodes));
  }
  co_return nodes;
}

void Reader::Adapt(const std::vector<Node>& nodes) {
  std::size_t bytes = 1;
  for (const Node& node : nodes) bytes += node.data.size();
  // It shrinks at once, but grows only on the evidence of nearly as many values.
  const std::size_t earned = std::min(std::max(window_, 2 * nodes.size()), kMaxWindow);
  window_ = std::clamp<std::size_t>(kReplyBytes * nodes.size() / bytes, 1, earned);
}

Future<void> Reader::Watch(std::string path) {
  if (!stopped_.ok()) return Future<void>::Ready(stopped_);
  const auto armed = std::make_shared<Promise<void>>();
  Future<void> future = armed->future();
  watches_[path] = armed;
  if (ready_) Arm(path, armed);
  return future;
}

// If this fails, the promise stays pending for the next side connection.
void Reader::Arm(const std::string& path, Armed armed) {
  side_->Watch(path).OnReady([armed = std::move(armed)](const absl::Status& status) {
    if (status.ok()) armed->Set(status);
  });
}

void Reader::Unwatch(const std::string& path) {
  const auto watch = watches_.extract(path);
  if (!watch) return;
  watch.mapped()->Set(MakeError(Error::kCancelled, "the watch was removed"));
  if (side_) side_->Unwatch(path);
}

Future<void> Reader::FlushWatches() {
  const auto self = shared_from_this();
  while (stopped_.ok()) {
    if (ready_) {
      const absl::Status flushed = co_await side_->Barrier();
      if (flushed.ok()) co_return flushed;
    } else {
      Future<void> ready = awaiting_ready_.emplace_back().future();
      (co_await ready).IgnoreError();
    }
  }
  co_return stopped_;
}

void Reader::OnChange(EventType type, std::string_view path) {
  if (path == kConfigPath) return ReadConfig(side_).Detach();
  // Until the side connection is ready, reads may not see the change. A kResync will cover it.
  const std::string_view inside = chroot_.FromServer(path);
  if (!ready_ || inside.empty() || chroot_.Hides(inside) || NameOf(inside) == kFillerName) return;
  Report(type, inside);
}

void Reader::Report(EventType type, std::string_view path) {
  if (const auto listener = listener_.lock()) listener->OnEvent({type, std::string(path)});
}

}  // namespace metastore::internal::zk
