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
// Follows that in the label of a session that fences writes. Release 0.1.0 has none.
constexpr std::string_view kWriterMark = "/writer-v1/";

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

std::chrono::system_clock::time_point TimeOf(std::uint64_t ms) {
  return std::chrono::system_clock::time_point(std::chrono::milliseconds(ms));
}

}  // namespace

std::string SessionKey(std::int64_t session) {
  return fmt::format("{}{:016x}", kSessionPrefix, session);
}

std::string SessionRef(const Shard& shard, std::int64_t session) {
  pb::SessionRef ref;
  ref.set_shard(shard.id);
  ref.set_session(session);
  return ref.SerializeAsString();
}

std::optional<WriterLabel> ParseWriterLabel(std::string_view opened) {
  const std::size_t mark = opened.rfind(kWriterMark);
  if (mark == std::string_view::npos) return std::nullopt;
  const std::optional<SessionId> owner = SessionIn(opened.substr(0, mark));
  if (!owner) return std::nullopt;
  return WriterLabel{.owner = *owner, .is_fence = !opened.ends_with(kWriterMark)};
}

Mutation ProbeMutation() {
  Mutation probe;
  probe.key = fmt::format("{}session-probe", kScratchPrefix);
  return probe;
}

ShardSessions::ShardSessions(Keyspace& keys)
    : keys_(keys),
      router_(keys.router()),
      id_(router_.loop().Random() | 1),
      timeout_(std::chrono::floor<std::chrono::milliseconds>(
          std::clamp(router_.context().session_timeout, kShortestSession, kLongestSession))),
      label_(fmt::format("{}#{:016x}", router_.context().identity, id_)) {}

std::string ShardSessions::writer_label() const { return label_ + std::string(kWriterMark); }

Stat ShardSessions::StatOf(const Meta& meta) const {
  Stat stat;
  stat.version = Version(meta.version);
  // Another client may have overridden the version with any number.
  stat.revision = std::clamp<std::int64_t>(meta.version, 0, kHighestVersion) + 1;
  if (meta.created_ms != 0) stat.created = TimeOf(meta.created_ms);
  if (meta.modified_ms != 0) stat.modified = TimeOf(meta.modified_ms);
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
  // The shard of the member record comes first, which shut_out.cc relies on.
  std::vector<Future<void>> first;
  first.push_back(OpenOn(router_.shards()[router_.IndexOf(MemberPath(id_))]));
  first.push_back(DetectFences());
  const absl::Status started = co_await AllOf(std::move(first));
  METASTORE_CO_CHECK(started);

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
  // A session that only reads need never be shut out.
  std::string label = router_.context().read_only ? label_ : writer_label();
  const auto id = co_await Create(shard, std::move(label));
  METASTORE_CO_CHECK(id);
  shard->session = *id;
  shard->confirmed = true;
  co_return absl::OkStatus();
}

Future<std::int64_t> ShardSessions::Create(ShardPtr shard, std::string label) {
  pb::CreateSessionRequest request;
  request.set_shard(shard->id);
  request.set_timeout_ms(static_cast<std::uint32_t>(timeout_ / 1ms));
  request.set_identity(std::move(label));
  // A second session with this label would outlive the first, and pass for a live member.
  const AskOptions once = {.once = true};
  const auto bytes =
      co_await router_.Ask(shard, "CreateSession", request.SerializeAsString(), once);
  METASTORE_CO_CHECK(bytes);
  pb::CreateSessionReply reply;
  if (!reply.ParseFromString(*bytes)) co_return MalformedReply("CreateSession");
  co_return reply.session();
}

// A server that cannot override versions would take the first half of a fenced write for an
// ephemeral put. So each leader is tried here on a scratch key, and each later one in Confirm.
Future<void> ShardSessions::DetectFences() {
  if (router_.legacy()) co_return absl::OkStatus();
  std::set<std::string> leaders;
  std::vector<Future<void>> probes;
  for (const ShardPtr& shard : router_.shards()) {
    if (leaders.insert(shard->leader).second) probes.push_back(ProbeOverrides(shard));
  }
  const absl::Status status = co_await AllOf(std::move(probes));
  if (status.ok()) keys_.EnableFences();
  co_return ErrorOf(status) == Error::kUnsupported ? absl::OkStatus() : status;
}

// kUnsupported if the shard's leader does not keep the numbers that a fenced write gives it.
Future<void> ShardSessions::ProbeOverrides(ShardPtr shard) {
  Mutation probe = ProbeMutation();
  probe.version = kPassingVersion;
  probe.modifications = -1;
  const AskOptions options = {.confirming = true, .timeout = timeout_ / 2};
  const auto kept = co_await keys_.Scribble(shard, std::move(probe), 1, options);
  METASTORE_CO_CHECK(kept);
  co_return kept->version == kPassingVersion && kept->modifications == -1 ? absl::OkStatus()
                                                                          : CannotFence();
}

// The probe commits, so the reads after it are not those of a deposed leader.
Future<void> ShardSessions::Confirm(ShardPtr shard) {
  std::vector<Future<void>> probes;
  probes.push_back(Probe(shard));
  if (keys_.fences()) probes.push_back(ProbeOverrides(shard));
  absl::Status status = co_await AllOf(std::move(probes));
  if (ErrorOf(status) == Error::kUnsupported) {
    co_return router_.End(fmt::format("shard {} has moved to {}, which cannot fence writes",
                                      shard->id, Printable(shard->leader)));
  }
  const std::int64_t session = shard->session.value_or(kNoSession);
  if (status.ok()) status = co_await CheckOwner(shard, session, {.confirming = true});
  if (status.ok()) status = co_await CheckHistory(shard);
  co_return ErrorOf(status) == Error::kSessionLost ? router_.End(MessageOf(status)) : status;
}

Future<void> ShardSessions::Probe(ShardPtr shard) {
  Mutation probe = ProbeMutation();
  probe.ephemeral = true;
  const AskOptions options = {.confirming = true, .timeout = timeout_ / 2};
  const auto written = co_await keys_.Scribble(shard, std::move(probe), 1, options);
  co_return written.status();
}

// Oxia keeps the label that a session was opened with.
Future<void> ShardSessions::CheckOwner(ShardPtr shard, std::int64_t session, AskOptions options) {
  const std::string key = SessionKey(session);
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

Future<void> ShardSessions::Heartbeat(bool ping) {
  std::set<ShardPtr> extended;
  Backoff backoff(kRequestRetry);
  Timer late(router_.loop());
  while (true) {
    if (!late.armed()) late.After(kLateHeartbeat, [this] { router_.Refresh(); });
    std::vector<std::pair<ShardPtr, Future<void>>> beats;
    for (const ShardPtr& shard : router_.shards()) {
      if (extended.contains(shard)) continue;
      beats.emplace_back(shard, KeepAliveOn(shard, ping));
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

Future<void> ShardSessions::KeepAliveOn(ShardPtr shard, bool ping) {
  // Even a ping must find a deposed leader out in the end. But a notification shows that the leader
  // still commits, so idle stores share each other's proofs instead of each making its own.
  const bool commits = shard->heard && router_.loop().Now() - shard->heard->arrived < timeout_ / 2;
  const AskOptions options = {.prove_leadership = !(ping && commits), .timeout = timeout_ / 2};
  const std::string request = SessionRef(*shard, shard->session.value_or(kNoSession));
  const auto reply = co_await router_.Ask(shard, "KeepAlive", request, options);
  if (ErrorOf(reply) != Error::kSessionLost) co_return reply.status();

  // A server forgets its sessions during an election, and says so. Only the log knows for sure.
  const absl::Status logged = co_await Probe(shard);
  METASTORE_CO_CHECK(logged);
  co_return MakeError(Error::kUnavailable, MessageOf(reply.status()));
}

Future<void> ShardSessions::Close() {
  std::vector<Future<void>> closing;
  for (const ShardPtr& shard : router_.shards()) {
    if (shard->session) closing.push_back(CloseOn(shard, *shard->session));
  }
  return AllOf(std::move(closing));
}

Future<void> ShardSessions::CloseOn(ShardPtr shard, std::int64_t session) {
  // Where the id may now be another client's, half the time goes to finding out.
  const bool ours = shard->confirmed;
  const AskOptions options = {.closing = true, .timeout = ours ? kCloseTimeout : kCloseTimeout / 2};
  absl::Status status;
  if (!ours) status = co_await CheckOwner(shard, session, options);
  if (status.ok()) {
    const auto reply =
        co_await router_.Ask(shard, "CloseSession", SessionRef(*shard, session), options);
    status = reply.status();
  }
  if (!status.ok()) {
    router_.context().log.Debug(
        fmt::format("the session on shard {} is left to expire: {}", shard->id, MessageOf(status)));
  }
  co_return absl::OkStatus();
}

}  // namespace metastore::internal::oxia
