#include "backends/oxia/session.h"

#include <fmt/core.h>
#include <oxia.pb.h>
#include <xxhash.h>

#include <algorithm>
#include <charconv>
#include <chrono>
#include <set>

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

std::string RefTo(const Shard& shard) {
  pb::SessionRef ref;
  ref.set_shard(shard.id);
  ref.set_session(shard.session.value_or(-1));
  return ref.SerializeAsString();
}

}  // namespace

Session::Session(Keyspace& keys)
    : keys_(keys),
      router_(keys.router()),
      id_(router_.loop().Random() | 1),
      timeout_(std::chrono::floor<std::chrono::milliseconds>(
          std::clamp(router_.context().session_timeout, kShortestSession, kLongestSession))),
      label_(fmt::format("{}#{:016x}", router_.context().identity, id_)) {}

Stat Session::StatOf(const Meta& meta) const {
  Stat stat;
  stat.version = Version(meta.version);
  stat.revision = std::max<std::int64_t>(meta.version, 0) + 1;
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

Future<void> Session::Open() {
  // A split meanwhile brings shards that have nothing to inherit.
  while (true) {
    std::vector<Future<void>> opening;
    for (const ShardPtr& shard : router_.shards()) {
      if (!shard->session) opening.push_back(OpenOn(shard));
    }
    if (opening.empty()) co_return absl::OkStatus();
    const absl::Status status = co_await AllOf(std::move(opening));
    METASTORE_CO_CHECK(status);
  }
}

Future<void> Session::OpenOn(ShardPtr shard) {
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
  co_return absl::OkStatus();
}

Future<void> Session::Heartbeat() {
  std::set<ShardPtr> extended;
  Backoff backoff(20ms, 200ms);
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
    // A token that is no longer accepted ends the session too: the next one reads it anew.
    if (ErrorOf(fatal) == Error::kSessionLost || ErrorOf(fatal) == Error::kUnauthenticated) {
      router_.Report([cause = MessageOf(fatal)](auto& listener) { listener.OnExpired(cause); });
      co_return MakeError(Error::kSessionLost, MessageOf(fatal));
    }
    METASTORE_CO_CHECK(fatal);
    if (retry) {
      const absl::Status paused = co_await router_.Pause(backoff.Next(router_.loop()));
      METASTORE_CO_CHECK(paused);
    }
  }
}

Future<void> Session::KeepAliveOn(ShardPtr shard) {
  const AskOptions options = {.prove_leadership = true, .timeout = timeout_ / 2};
  const auto reply = co_await router_.Ask(shard, "KeepAlive", RefTo(*shard), options);
  if (ErrorOf(reply) != Error::kSessionLost) co_return reply.status();

  // A server forgets its sessions during an election, and says so. Only the log knows for sure.
  Mutation probe;
  probe.key = ".metastore-session-probe";
  probe.ephemeral = true;
  const auto written = co_await keys_.Scribble(shard, std::move(probe));
  METASTORE_CO_CHECK(written);
  co_return MakeError(Error::kUnavailable, MessageOf(reply.status()));
}

Future<void> Session::Close() {
  std::vector<Future<void>> closing;
  for (const ShardPtr& shard : router_.shards()) {
    if (shard->session) closing.push_back(CloseOn(shard));
  }
  return AllOf(std::move(closing));
}

Future<void> Session::CloseOn(ShardPtr shard) {
  const AskOptions options = {.closing = true, .timeout = kCloseTimeout};
  const auto reply = co_await router_.Ask(shard, "CloseSession", RefTo(*shard), options);
  if (!reply.ok()) {
    router_.context().log.Debug(fmt::format("the session on shard {} is left to expire: {}",
                                            shard->id, MessageOf(reply.status())));
  }
  co_return absl::OkStatus();
}

}  // namespace metastore::internal::oxia
