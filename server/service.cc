#include "server/service.h"

#include <absl/strings/cord.h>
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <deque>
#include <utility>

#include "core/text.h"

namespace metastore::internal::server {
namespace {

constexpr std::uint32_t kMinSessionMs = 2'000;
constexpr std::uint32_t kMaxSessionMs = 300'000;
constexpr std::size_t kMaxWritesInFlight = 1024;
constexpr std::size_t kMaxWriteBytesInFlight = std::size_t{8} << 20;

// Errors.

// One of Oxia's own errors, as 0.17 and as 0.16 send it.
struct Reason {
  const char* name;
  absl::StatusCode code;
  int old_code;
};
constexpr Reason kNoShard = {"SHARD_NOT_FOUND", absl::StatusCode::kNotFound, 106};
constexpr Reason kNoSession = {"SESSION_NOT_FOUND", absl::StatusCode::kNotFound, 108};
constexpr Reason kBadTimeout = {"INVALID_SESSION_TIMEOUT", absl::StatusCode::kInvalidArgument, 109};
constexpr Reason kBehind = {"RESOURCE_UNAVAILABLE", absl::StatusCode::kUnavailable, 104};
// Ours alone. It tells a client that nothing of the request was applied.
constexpr Reason kDiskFull = {"DISK_FULL", absl::StatusCode::kResourceExhausted, 8};
constexpr std::array kReasons = {kNoShard, kNoSession, kBadTimeout, kBehind, kDiskFull};

absl::Status Failure(const Reason& reason, const std::string& message) {
  absl::Status status(reason.code, "oxia: " + message);
  status.SetPayload(reason.name, absl::Cord("oxia.io"));
  return status;
}

// Abseil numbers its codes as gRPC does.
rpc::Status Encode(const absl::Status& status, bool old_errors) {
  rpc::Status encoded(static_cast<rpc::Code>(status.code()), MessageOf(status));
  if (status.ok()) return encoded;
  const auto* reason = std::find_if(kReasons.begin(), kReasons.end(), [&](const Reason& each) {
    return status.GetPayload(each.name).has_value();
  });
  if (reason == kReasons.end()) return encoded;
  if (old_errors) {
    encoded.code = static_cast<rpc::Code>(reason->old_code);
    return encoded;
  }
  pb::ErrorInfo info;
  info.set_reason(reason->name);
  info.set_domain("oxia.io");
  pb::ErrorDetails details;
  details.set_code(static_cast<int>(encoded.code));
  details.set_message(encoded.message);
  pb::ErrorDetails::Detail& detail = *details.add_details();
  detail.set_type_url("type.googleapis.com/google.rpc.ErrorInfo");
  detail.set_value(info.SerializeAsString());
  encoded.details = details.SerializeAsString();
  return encoded;
}

// Steps that the methods share.

// A method's coroutine keeps its call alive.
struct Context {
  Context(Node& node, std::shared_ptr<Call> call) : node(&node), call(std::move(call)) {}

  Node* node;
  std::shared_ptr<Call> call;
};

absl::Status Parse(const Result<std::string>& bytes, google::protobuf::MessageLite& message) {
  if (!bytes.ok()) return bytes.status();
  if (message.ParseFromString(*bytes)) return absl::OkStatus();
  return absl::InvalidArgumentError("the request is not a message of this method");
}

absl::StatusOr<Leader*> LeaderOf(Node& node, std::int64_t shard) {
  if (Leader* leader = node.Find(shard)) return leader;
  return Failure(kNoShard, fmt::format("there is no shard {}", shard));
}

// Sends what the node has just read or written, once that is safe to tell.
Future<void> Send(Context context, std::string message, bool last) {
  const absl::Status stored = co_await context.node->Stored();
  METASTORE_CO_CHECK(stored);
  if (last) co_return context.call->WriteLast(std::move(message));
  Future<void> writing = context.call->Write(std::move(message));
  co_return co_await writing;
}

Future<void> SendLast(const Context& context, const google::protobuf::MessageLite& message) {
  return Send(context, message.SerializeAsString(), /*last=*/true);
}

Future<void> Fail(absl::Status error) { return Future<void>::Ready(std::move(error)); }

// Counts a request that has been answered.
void Tally(Node& node, Histogram ServerStats::* times, Time arrived) {
  (node.counts().*times).Add((node.loop().Now() - arrived) / std::chrono::microseconds(1));
}

// Reads the one request of a call to a shard, and hands it to `Method`.
template <typename Request, Future<void> (*Method)(Context, Leader*, Request)>
Future<void> OnShard(Context context) {
  Request request;
  {
    const Result<std::string> bytes = co_await context.call->Read();
    const absl::Status parsed = Parse(bytes, request);
    METASTORE_CO_CHECK(parsed);
  }
  if constexpr (requires { request.has_shard(); }) {
    if (!request.has_shard()) co_return absl::InvalidArgumentError("the request names no shard");
  }
  // Oxia's Go client leaves the shard out of this request, which gets it the very first one.
  if constexpr (std::is_same_v<Request, pb::SequenceRequest>) {
    if (request.shard() == 0 && context.node->Find(0) == nullptr) {
      const absl::StatusOr<Layout> layout = context.node->Open(std::string(kDefaultNamespace));
      METASTORE_CO_CHECK(layout);
      request.set_shard(layout->first_id);
    }
  }
  const absl::StatusOr<Leader*> leader = LeaderOf(*context.node, request.shard());
  METASTORE_CO_CHECK(leader);
  Future<void> answering = Method(context, *leader, std::move(request));
  co_return co_await answering;
}

// Routing.

Future<void> GetShardAssignments(Context context) {
  pb::AssignmentsRequest request;
  const Result<std::string> bytes = co_await context.call->Read();
  const absl::Status parsed = Parse(bytes, request);
  METASTORE_CO_CHECK(parsed);
  if (request.namespace_name().empty()) request.set_namespace_name(std::string(kDefaultNamespace));
  const absl::StatusOr<Layout> layout = context.node->Open(request.namespace_name());
  METASTORE_CO_CHECK(layout);

  pb::Assignments assignments;
  pb::Assignments::Entry& entry = *assignments.add_namespaces();
  entry.set_name(request.namespace_name());
  entry.mutable_table()->set_router(pb::ShardTable::ROUTER_XXH3);
  for (int index = 0; index < layout->shards; ++index) {
    pb::Shard& shard = *entry.mutable_table()->add_shards();
    shard.set_id(layout->first_id + index);
    // The address that reached us once will do so again, through whatever lies between.
    shard.set_leader(context.call->authority());
    const HashRange range = RangeOf(index, layout->shards);
    shard.mutable_hashes()->set_first(range.first);
    shard.mutable_hashes()->set_last(range.last);
  }
  Future<void> sending = Send(context, assignments.SerializeAsString(), /*last=*/false);
  absl::Status status = co_await sending;
  while (status.ok() && !context.call->ended()) status = co_await context.call->wakeup().Wait();
  co_return status;
}

// Writes.

absl::StatusOr<pb::WriteReply> Apply(Leader& leader, pb::WriteRequest request) {
  absl::StatusOr<pb::WriteReply> reply = leader.Write(std::move(request));
  if (!absl::IsResourceExhausted(reply.status())) return reply;
  return Failure(kDiskFull, MessageOf(reply.status()));
}

Future<void> Write(Context context, Leader* leader, pb::WriteRequest request) {
  const Time arrived = context.node->loop().Now();
  const absl::StatusOr<pb::WriteReply> reply = Apply(*leader, std::move(request));
  METASTORE_CO_CHECK(reply);
  Future<void> sending = SendLast(context, *reply);
  const absl::Status sent = co_await sending;
  Tally(*context.node, &ServerStats::write_microseconds, arrived);
  co_return sent;
}

// The writes of one stream that are applied and not yet answered.
struct Pipeline {
  struct Entry {
    Future<void> stored;
    std::string reply;
    std::size_t bytes;
    Time arrived;
  };

  explicit Pipeline(EventLoop& loop) : room(loop) {}

  bool full() const {
    return entries.size() >= kMaxWritesInFlight || bytes >= kMaxWriteBytesInFlight;
  }

  std::deque<Entry> entries;
  std::size_t bytes = 0;
  Signal room;
  // Why the stream ends.
  std::optional<absl::Status> end;
};

// Applies requests while earlier ones wait for the disk, so that they share its next sync.
Future<void> FillPipeline(Context context, Leader* leader, std::shared_ptr<Pipeline> pipeline) {
  while (!pipeline->end) {
    if (pipeline->full()) {
      const absl::Status woken = co_await pipeline->room.Wait();
      METASTORE_CO_CHECK(woken);
      continue;
    }
    const Result<std::string> bytes = co_await context.call->Read();
    const Time arrived = context.node->loop().Now();
    pb::WriteRequest request;
    const absl::Status parsed = Parse(bytes, request);
    METASTORE_CO_CHECK(parsed);
    const absl::StatusOr<pb::WriteReply> reply = Apply(*leader, std::move(request));
    METASTORE_CO_CHECK(reply);

    std::string encoded = reply->SerializeAsString();
    const std::size_t size = bytes->size() + encoded.size();
    pipeline->bytes += size;
    pipeline->entries.push_back({context.node->Stored(), std::move(encoded), size, arrived});
    context.call->wakeup().Notify();
  }
  co_return absl::OkStatus();
}

// As in Oxia, the end of the requests ends the stream, whatever is still unanswered. A refusal
// waits for the answers before it, or a client would take those writes for refused too.
Future<void> DrainPipeline(Context context, std::shared_ptr<Pipeline> pipeline) {
  const auto over = [&] {
    return pipeline->end && (pipeline->entries.empty() || absl::IsOutOfRange(*pipeline->end));
  };
  while (!over() && !context.call->ended()) {
    if (pipeline->entries.empty()) {
      const absl::Status woken = co_await context.call->wakeup().Wait();
      METASTORE_CO_CHECK(woken);
      continue;
    }
    Pipeline::Entry& entry = pipeline->entries.front();
    const absl::Status stored = co_await entry.stored;
    METASTORE_CO_CHECK(stored);
    Tally(*context.node, &ServerStats::write_microseconds, entry.arrived);
    Future<void> writing = context.call->Write(std::move(entry.reply));
    const absl::Status written = co_await writing;
    METASTORE_CO_CHECK(written);
    pipeline->bytes -= entry.bytes;
    pipeline->entries.pop_front();
    pipeline->room.Notify();
  }
  const absl::Status end = pipeline->end.value_or(absl::OkStatus());
  co_return absl::IsOutOfRange(end) ? absl::OkStatus() : end;
}

absl::StatusOr<Leader*> LeaderInHeaders(const Context& context) {
  const auto shard = ParseNumber<std::int64_t>(context.call->Header("shard-id").value_or(""));
  if (!shard || !context.call->Header("namespace")) {
    return absl::UnknownError("WriteStream needs the headers shard-id and namespace");
  }
  return LeaderOf(*context.node, *shard);
}

Future<void> WriteStream(Context context) {
  const absl::StatusOr<Leader*> leader = LeaderInHeaders(context);
  METASTORE_CO_CHECK(leader);
  const auto pipeline = std::make_shared<Pipeline>(context.node->loop());
  FillPipeline(context, *leader, pipeline)
      .OnReady([call = context.call, pipeline](absl::Status end) {
        pipeline->end = std::move(end);
        call->wakeup().Notify();
      });
  Future<void> draining = DrainPipeline(context, pipeline);
  const absl::Status status = co_await draining;
  pipeline->end = status;
  pipeline->room.Notify();
  co_return status;
}

// Reads. A client that is slow to take one chunk holds up the making of the next.

// The next chunk of the reply, from the get numbered `next`.
std::string ReadChunk(const Shard& shard, const pb::ReadRequest& request, int& next) {
  pb::ReadReply reply;
  for (std::size_t bytes = 0; next < request.gets_size() && bytes < kChunkBytes; ++next) {
    pb::GetResult& result = *reply.add_results() = shard.Get(request.gets(next));
    bytes += result.value().size() + result.key().size() + sizeof(result);
  }
  return reply.SerializeAsString();
}

Future<void> Read(Context context, Leader* leader, pb::ReadRequest request) {
  const Time arrived = context.node->loop().Now();
  context.node->counts().read_batch_sizes.Add(request.gets_size());
  for (int next = 0; next < request.gets_size();) {
    std::string chunk = ReadChunk(leader->shard(), request, next);
    Future<void> sending = Send(context, std::move(chunk), next == request.gets_size());
    const absl::Status sent = co_await sending;
    METASTORE_CO_CHECK(sent);
  }
  Tally(*context.node, &ServerStats::read_microseconds, arrived);
  co_return absl::OkStatus();
}

template <typename Reply, bool (Shard::*Fill)(pb::RangeRequest&, Reply&) const>
Future<void> ReadRange(Context context, Leader* leader, pb::RangeRequest range) {
  if (range.has_index()) {
    range.set_start(oxia::IndexBound(range.index(), range.start()));
    range.set_end(oxia::IndexBound(range.index(), range.end()));
  }
  const Time arrived = context.node->loop().Now();
  for (bool more = true; more;) {
    std::string chunk;
    {
      Reply reply;
      more = (leader->shard().*Fill)(range, reply);
      chunk = reply.SerializeAsString();
    }
    // An empty range gets no message at all.
    Future<void> sending =
        chunk.empty() ? context.node->Stored() : Send(context, std::move(chunk), !more);
    const absl::Status sent = co_await sending;
    METASTORE_CO_CHECK(sent);
  }
  Tally(*context.node, &ServerStats::read_microseconds, arrived);
  co_return absl::OkStatus();
}

// Streams that follow a shard. They keep only their place, so a slow one costs nothing.

Future<void> GetNotifications(Context context, Leader* leader, pb::NotificationsRequest request) {
  const Subscription following = leader->Follow(context.call->wakeup());
  const Shard& shard = leader->shard();
  std::int64_t offset = request.has_after_offset() ? request.after_offset() : shard.offset();
  absl::Status status;
  if (!request.has_after_offset()) {
    pb::NotificationBatch start;
    start.set_shard(request.shard());
    start.set_offset(offset);
    Future<void> sending = Send(context, start.SerializeAsString(), /*last=*/false);
    status = co_await sending;
  }

  // As in Oxia, a stream that starts among trimmed batches skips them without a word. One that is
  // overtaken later is ended: clients look for a gap only at the start.
  bool may_skip = request.has_after_offset();
  while (status.ok() && !context.call->ended()) {
    const std::int64_t previous = offset;
    const RowPtr batch = shard.NextNotifications(offset);
    if (!batch) {
      status = co_await context.call->wakeup().Wait();
      continue;
    }
    if (offset != previous + 1 && !may_skip) {
      co_return Failure(kBehind, "the stream fell behind the notifications that are kept");
    }
    may_skip = false;
    Future<void> sending = Send(context, batch->value, /*last=*/false);
    status = co_await sending;
  }
  co_return status;
}

Future<void> GetSequenceUpdates(Context context, Leader* leader, pb::SequenceRequest request) {
  const Subscription following = leader->Follow(context.call->wakeup());
  // A key is news if it was written after the last one sent. Its name does not tell, since deleting
  // the highest key makes the sequence repeat it.
  std::optional<std::int64_t> sent_version;
  absl::Status status;
  while (status.ok() && !context.call->ended()) {
    pb::Get last;
    last.set_key(leader->shard().LastInSequence(request.key()));
    const std::int64_t version = leader->shard().Get(last).version().id();
    if (last.key().empty() || version <= sent_version) {
      status = co_await context.call->wakeup().Wait();
      continue;
    }
    sent_version = version;
    pb::SequenceUpdate update;
    update.set_highest_key(last.key());
    Future<void> sending = Send(context, update.SerializeAsString(), /*last=*/false);
    status = co_await sending;
  }
  co_return status;
}

// Sessions.

Future<void> CreateSession(Context context, Leader* leader, pb::CreateSessionRequest request) {
  if (request.timeout_ms() < kMinSessionMs || request.timeout_ms() > kMaxSessionMs) {
    return Fail(Failure(kBadTimeout, fmt::format("invalid session timeout {} ms; use 2s to 5m",
                                                 request.timeout_ms())));
  }
  const absl::StatusOr<std::int64_t> session = leader->CreateSession(request);
  if (!session.ok()) return Fail(session.status());
  pb::CreateSessionReply reply;
  reply.set_session(*session);
  return SendLast(context, reply);
}

template <bool (Leader::*Act)(std::int64_t)>
Future<void> OnSession(Context context, Leader* leader, pb::SessionRef request) {
  const bool found = (leader->*Act)(request.session());
  // The session's end must be on disk too, or a restart would bring it back.
  const absl::Status stored = co_await context.node->Stored();
  METASTORE_CO_CHECK(stored);
  if (!found) co_return Failure(kNoSession, "session not found");
  co_return context.call->WriteLast(std::string());
}

Future<void> CheckHealth(Context context) {
  const Result<std::string> request = co_await context.call->Read();
  METASTORE_CO_CHECK(request);
  Future<void> sending = Send(context, "\x08\x01", /*last=*/true);  // status: SERVING
  co_return co_await sending;
}

struct Method {
  std::string_view name;
  Future<void> (*answer)(Context);
};
constexpr std::array<Method, 11> kMethods = {{
    {"GetShardAssignments", GetShardAssignments},
    {"Write", OnShard<pb::WriteRequest, Write>},
    {"WriteStream", WriteStream},
    {"Read", OnShard<pb::ReadRequest, Read>},
    {"List", OnShard<pb::RangeRequest, ReadRange<pb::ListReply, &Shard::List>>},
    {"RangeScan", OnShard<pb::RangeRequest, ReadRange<pb::ReadReply, &Shard::Scan>>},
    {"GetSequenceUpdates", OnShard<pb::SequenceRequest, GetSequenceUpdates>},
    {"GetNotifications", OnShard<pb::NotificationsRequest, GetNotifications>},
    {"CreateSession", OnShard<pb::CreateSessionRequest, CreateSession>},
    {"KeepAlive", OnShard<pb::SessionRef, OnSession<&Leader::KeepAlive>>},
    {"CloseSession", OnShard<pb::SessionRef, OnSession<&Leader::CloseSession>>},
}};
constexpr std::array<std::string_view, 2> kServices = {"/io.oxia.proto.v1.OxiaClient/",
                                                       "/io.streamnative.oxia.proto.OxiaClient/"};

Future<void> Dispatch(const Context& context) {
  const std::string_view path = context.call->method();
  if (path == "/grpc.health.v1.Health/Check") return CheckHealth(context);
  for (const std::string_view service : kServices) {
    if (!path.starts_with(service)) continue;
    for (const Method& method : kMethods) {
      if (path.substr(service.size()) == method.name) return method.answer(context);
    }
  }
  return Fail(absl::UnimplementedError(fmt::format("unknown method {}", Quote(path))));
}

}  // namespace

Future<rpc::Status> Answer(Node* node, std::shared_ptr<Call> call) {
  const bool old_errors = node->options().old_errors;
  ++node->counts().open_calls;
  Future<void> answering = Dispatch(Context(*node, call));
  const absl::Status status = co_await answering;
  --node->counts().open_calls;
  if (!status.ok() && !call->ended()) {
    ++node->counts().errors[ToLower(absl::StatusCodeToString(status.code()))];
  }
  co_return Encode(status, old_errors);
}

}  // namespace metastore::internal::server
