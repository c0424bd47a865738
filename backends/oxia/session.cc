#include "backends/oxia/session.h"

#include <fmt/core.h>
#include <oxia.pb.h>
#include <xxhash.h>

#include <algorithm>
#include <charconv>
#include <chrono>
#include <set>

#include "core/text.h"

namespace metastore::internal::oxia {
namespace {

namespace pb = wire::oxia;
using namespace std::chrono_literals;

constexpr Duration kShortestSession = 2s;
constexpr Duration kLongestSession = 5min;
constexpr Duration kCloseTimeout = 2s;
// A heartbeat that takes longer than this may have gone by an outdated table.
constexpr Duration kLateHeartbeat = 1s;

// '#' and 16 hexadecimal digits.
constexpr std::size_t kLabelSuffix = 17;

// The session that a label of our kind names.
std::optional<SessionId> SessionIn(std::string_view label) {
  if (label.size() < kLabelSuffix || label[label.size() - kLabelSuffix] != '#') return std::nullopt;
  SessionId id = 0;
  const char* end = label.data() + label.size();
  if (std::from_chars(end - kLabelSuffix + 1, end, id, 16).ptr != end || id == 0) {
    return std::nullopt;
  }
  return id;
}

absl::Status Replaced(const Shard& shard, std::string_view sign) {
  return MakeError(Error::kSessionLost,
                   fmt::format("shard {} at {} {}: the namespace was wiped, restored or replaced",
                               shard.id, Printable(shard.leader), sign));
}

std::string RefTo(const Shard& shard) {
  pb::SessionRef ref;
  ref.set_shard(shard.id);
  ref.set_session(shard.session.value_or(-1));
  return ref.SerializeAsString();
}

}  // namespace

ShardSessions::ShardSessions(Keyspace& keys)
    : keys_(keys),
      router_(keys.router()),
      id_(router_.loop().Random() | 1),
      timeout_(std::chrono::floor<std::chrono::milliseconds>(
          std::clamp(router_.context().session_timeout, kShortestSession, kLongestSession))),
      label_(fmt::format("{}#{:016x}", router_.context().identity, id_)) {}

Stat ShardSessions::StatOf(const Meta& meta) const {
  Stat stat;
  stat.version = Version(meta.version);
  // Another client may have overridden the version with any number.
  stat.revision = std::clamp<std::int64_t>(meta.version, 0, kHighestVersion) + 1;
  if (!meta.ephemeral) return stat;

  const std::string_view label = meta.label;
  const std::optional<SessionId> named = SessionIn(label);
  stat.ephemeral = true;
  // Oxia's own clients label their records with an identity alone.
  stat.session = named ? *named : XXH3_64bits(label.data(), label.size()) | 1;
  stat.created_by_self =
      named && label.substr(0, label.size() - kLabelSuffix) == router_.context().identity;
  stat.in_this_session = label == label_;
  return stat;
}

Future<void> ShardSessions::Open() {
  // A split meanwhile brings shards that have nothing to inherit.
  const auto lacking = [](const ShardPtr& shard) { return !shard->session; };
  while (std::ranges::any_of(router_.shards(), lacking)) {
    std::vector<Future<void>> opening;
    for (const ShardPtr& shard : router_.shards()) {
      if (lacking(shard)) opening.push_back(OpenOn(shard));
    }
    const absl::Status status = co_await AllOf(std::move(opening));
    METASTORE_CO_CHECK(status);
  }
  router_.ConfirmWith(std::bind_front(&ShardSessions::Confirm, this));
  co_return absl::OkStatus();
}

Future<void> ShardSessions::OpenOn(ShardPtr shard) {
  pb::CreateSessionRequest request;
  request.set_shard(shard->id);
  request.set_timeout_ms(static_cast<std::uint32_t>(timeout_ / 1ms));
  request.set_identity(label_);
  const auto bytes =
      co_await router_.Ask(shard, "CreateSession", request.SerializeAsString(), AskOptions());
  METASTORE_CO_CHECK(bytes);
  pb::CreateSessionReply reply;
  if (!reply.ParseFromString(*bytes)) co_return MalformedReply("CreateSession");
  shard->session = reply.session();
  shard->confirmed = true;
  co_return absl::OkStatus();
}

// The probe commits, so the reads after it are not those of a deposed leader.
Future<void> ShardSessions::Confirm(ShardPtr shard) {
  absl::Status status = co_await Probe(shard);
  if (status.ok()) status = co_await CheckOwner(shard, {.confirming = true});
  if (status.ok()) status = co_await CheckHistory(shard);
  co_return ErrorOf(status) == Error::kSessionLost ? router_.End(MessageOf(status)) : status;
}

// Whether the shard's log has a session with our id.
Future<void> ShardSessions::Probe(ShardPtr shard) {
  Mutation probe;
  probe.key = fmt::format("{}session-probe", kScratchPrefix);
  probe.ephemeral = true;
  const AskOptions options = {.confirming = true, .timeout = timeout_ / 2};
  const auto written = co_await keys_.Scribble(shard, std::move(probe), 1, options);
  co_return written.status();
}

// Oxia keeps the label that a session was opened with.
Future<void> ShardSessions::CheckOwner(ShardPtr shard, AskOptions options) {
  const std::string key = fmt::format("__oxia/session/{:016x}", shard->session.value_or(-1));
  const auto opened = co_await keys_.ReadInternal(shard, key, options);
  METASTORE_CO_CHECK(opened);
  if (opened->empty() || opened->find(label_) != std::string::npos) co_return absl::OkStatus();
  co_return Replaced(*shard, "has given our session's id to another client");
}

// A backup has our session too, but not what came after it. Its log is shorter than the one that we
// heard of, or has grown again with other entries.
Future<void> ShardSessions::CheckHistory(ShardPtr shard) {
  if (!shard->heard) co_return absl::OkStatus();
  const Shard::Heard heard = *shard->heard;
  const AskOptions options = {.confirming = true};
  const auto committed = co_await keys_.ReadInternal(shard, kCommitOffsetKey, options);
  METASTORE_CO_CHECK(committed);
  if (ParseNumber<std::int64_t>(*committed).value_or(heard.offset) < heard.offset) {
    co_return Replaced(*shard,
                       fmt::format("is back at offset {}, from {}", *committed, heard.offset));
  }

  if (router_.legacy()) co_return absl::OkStatus();  // it cannot scan its notifications

  pb::RangeRequest request;
  request.set_shard(shard->id);
  request.set_start(fmt::format("__oxia/notifications/{:016x}", heard.offset));
  request.set_end(request.start() + '\x01');
  request.set_with_internal_keys(true);
  const auto bytes = co_await router_.Ask(shard, "RangeScan", request.SerializeAsString(), options);
  METASTORE_CO_CHECK(bytes);
  pb::ReadReply reply;
  pb::NotificationBatch batch;
  const bool kept = reply.ParseFromString(*bytes) && reply.results_size() == 1 &&
                    batch.ParseFromString(reply.results(0).value());
  if (!kept || batch.timestamp_ms() == heard.timestamp_ms) co_return absl::OkStatus();
  co_return Replaced(*shard, fmt::format("has another entry at offset {}", heard.offset));
}

Future<void> ShardSessions::Heartbeat() {
  std::set<ShardPtr> extended;
  Backoff backoff(kRequestRetry);
  Timer late(router_.loop());
  while (true) {
    if (!late.armed()) late.After(kLateHeartbeat, [this] { router_.Refresh(); });
    std::vector<std::pair<ShardPtr, Future<void>>> beats;
    for (const ShardPtr& shard : router_.shards()) {
      if (!extended.contains(shard)) beats.emplace_back(shard, KeepAliveOn(shard));
    }
    if (beats.empty()) co_return absl::OkStatus();

    absl::Status fatal;
    bool retry = false;
    for (auto& [shard, beat] : beats) {
      const absl::Status status = co_await beat;
      if (status.ok()) {
        extended.insert(shard);
      } else if (ErrorOf(status) == Error::kUnavailable) {
        retry = true;
      } else {
        fatal.Update(status);
      }
    }
    if (ErrorOf(fatal) == Error::kSessionLost || ErrorOf(fatal) == Error::kPermissionDenied) {
      co_return router_.End(MessageOf(fatal));
    }
    METASTORE_CO_CHECK(fatal);
    if (retry) {
      const absl::Status paused = co_await router_.Pause(backoff.Next(router_.loop()));
      METASTORE_CO_CHECK(paused);
    }
  }
}

Future<void> ShardSessions::KeepAliveOn(ShardPtr shard) {
  const AskOptions options = {.prove_leadership = true, .timeout = timeout_ / 2};
  const auto reply = co_await router_.Ask(shard, "KeepAlive", RefTo(*shard), options);
  if (ErrorOf(reply) != Error::kSessionLost) co_return reply.status();

  // A server forgets its sessions during an election, and says so. Only the log knows for sure.
  const absl::Status logged = co_await Probe(shard);
  METASTORE_CO_CHECK(logged);
  co_return MakeError(Error::kUnavailable, MessageOf(reply.status()));
}

Future<void> ShardSessions::Close() {
  std::vector<Future<void>> closing;
  for (const ShardPtr& shard : router_.shards()) {
    if (shard->session) closing.push_back(CloseOn(shard));
  }
  return AllOf(std::move(closing));
}

Future<void> ShardSessions::CloseOn(ShardPtr shard) {
  // Where the id may now be another client's, half the time goes to finding out.
  const bool ours = shard->confirmed;
  const AskOptions options = {.closing = true, .timeout = ours ? kCloseTimeout : kCloseTimeout / 2};
  absl::Status status;
  if (!ours) status = co_await CheckOwner(shard, options);
  if (status.ok()) {
    const auto reply = co_await router_.Ask(shard, "CloseSession", RefTo(*shard), options);
    status = reply.status();
  }
  if (!status.ok()) {
    router_.context().log.Debug(
        fmt::format("the session on shard {} is left to expire: {}", shard->id, MessageOf(status)));
  }
  co_return absl::OkStatus();
}

}  // namespace metastore::internal::oxia
