#include "backends/oxia/fences.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "core/text.h"

namespace metastore::internal::oxia {
namespace {

constexpr std::string_view kNamePrefix = "1:";
constexpr std::size_t kTokenDigits = 16;

struct ParsedName {
  struct Part {
    HashRange hashes;
    std::int64_t session = 0;
  };

  std::string token;
  std::vector<Part> parts;
};

std::optional<ParsedName> ParseName(std::string_view name) {
  const std::size_t token_end = kNamePrefix.size() + kTokenDigits;
  if (!name.starts_with(kNamePrefix) || name.size() <= token_end) return std::nullopt;
  ParsedName parsed;
  parsed.token = name.substr(kNamePrefix.size(), kTokenDigits);
  for (name.remove_prefix(token_end); !name.empty();) {
    const std::string_view part = name.substr(0, name.find(',', 1));
    name.remove_prefix(part.size());
    const std::size_t equals = part.find('=');
    if (!part.starts_with(',') || equals == std::string_view::npos) return std::nullopt;
    const auto first = ParseNumber<std::uint32_t>(part.substr(1, equals - 1), 16);
    const auto session = ParseNumber<std::int64_t>(part.substr(equals + 1), 16);
    if (!first || !session || *session < 0) return std::nullopt;
    if (parsed.parts.empty() ? *first != 0 : *first <= parsed.parts.back().hashes.first) {
      return std::nullopt;
    }
    if (!parsed.parts.empty()) parsed.parts.back().hashes.last = *first - 1;
    parsed.parts.push_back({{*first, kAllHashes.last}, *session});
  }
  return parsed;
}

}  // namespace

Future<std::string> Fences::Open() {
  const std::string token = fmt::format("{:016x}", router_.loop().Random());
  const std::vector<ShardPtr> shards = router_.shards();
  const auto fence = std::make_shared<Fence>();
  std::vector<Future<void>> opening;
  for (const ShardPtr& shard : shards) {
    opening.push_back(OpenOn(shard, session_.writer_label() + token, fence.get()));
  }
  const absl::Status opened = co_await AllOf(std::move(opening));
  if (!opened.ok()) {
    if (!router_.stopped()) router_.Track(Abandon(fence));
    co_return opened;
  }
  fence->name = fmt::format("{}{}", kNamePrefix, token);
  for (const ShardPtr& shard : shards) {
    fence->name += fmt::format(",{:x}={:x}", shard->hashes.first, fence->SessionOn(shard->id));
  }
  open_[fence->name] = fence;
  co_return fence->name;
}

// The probe comes second. So a fence is only ever used on a shard where it was opened while our own
// session was there, which shut_out.cc relies on.
Future<void> Fences::OpenOn(ShardPtr shard, std::string label, Fence* fence) {
  const auto id = co_await session_.Create(shard, label);
  METASTORE_CO_CHECK(id);
  fence->sessions[shard->id] = *id;
  co_return co_await session_.Probe(shard);
}

// A split ends a fence. The halves replay their parent's last entries by the hash of each key, so
// one of them may have missed that the fence's session was closed.
FencePtr Fences::Find(const std::string& name) {
  const auto found = open_.find(name);
  if (found == open_.end()) return nullptr;
  const auto covered = [&](const ShardPtr& shard) {
    return found->second->sessions.contains(shard->id);
  };
  if (std::ranges::all_of(router_.shards(), covered)) return found->second;
  open_.erase(found);
  return nullptr;
}

Future<void> Fences::Check(FencePtr fence) {
  std::vector<Future<void>> checks;
  for (const ShardPtr& shard : router_.shards()) checks.push_back(CheckOn(shard, fence));
  const absl::Status checked = co_await AllOf(std::move(checks));
  co_return Find(fence->name) ? checked : FenceClosed();
}

Future<void> Fences::CheckOn(ShardPtr shard, FencePtr fence) {
  Mutation probe = ProbeMutation();
  probe.fence = fence;
  const AskOptions options = {.timeout = session_.timeout() / 2};
  const auto written = co_await keys_.Scribble(shard, std::move(probe), 1, options);
  if (ErrorOf(written) == Error::kFenced) open_.erase(fence->name);
  co_return written.status();
}

Future<void> Fences::KeepAlive() {
  std::vector<FencePtr> fences;
  for (const auto& [name, fence] : open_) fences.push_back(fence);
  std::vector<Future<void>> beats;
  for (const FencePtr& fence : fences) {
    if (!Find(fence->name)) continue;
    for (const ShardPtr& shard : router_.shards()) beats.push_back(KeepAliveOn(shard, fence));
  }
  (co_await AllOf(std::move(beats))).IgnoreError();
  co_return absl::OkStatus();
}

Future<void> Fences::KeepAliveOn(ShardPtr shard, FencePtr fence) {
  const AskOptions options = {.timeout = session_.timeout() / 2};
  const std::string request = SessionRef(*shard, fence->SessionOn(shard->id));
  const auto reply = co_await router_.Ask(shard, "KeepAlive", request, options);
  if (ErrorOf(reply) != Error::kSessionLost) co_return reply.status();
  // A server forgets its sessions during an election, and says so. Only the log knows for sure.
  co_return co_await CheckOn(shard, fence);
}

Future<void> Fences::CloseOwn() {
  std::vector<Future<void>> closing;
  for (const auto& [name, fence] : std::exchange(open_, {})) closing.push_back(Abandon(fence));
  return AllOf(std::move(closing));
}

Future<void> Fences::Abandon(FencePtr fence) {
  std::vector<Future<void>> closing;
  for (const ShardPtr& shard : router_.shards()) {
    const std::int64_t id = fence->SessionOn(shard->id);
    if (id != kNoSession) closing.push_back(session_.CloseOn(shard, id));
  }
  return AllOf(std::move(closing));
}

Future<void> Fences::Close(std::string name) {
  const std::optional<ParsedName> parsed = ParseName(name);
  if (!parsed) {
    co_return MakeError(Error::kInvalidArgument,
                        Quote(name) + " names no fence that this release can close on Oxia");
  }
  open_.erase(name);
  std::vector<Future<void>> closing;
  for (const ShardPtr& shard : router_.shards()) {
    for (const ParsedName::Part& part : parsed->parts) {
      if (!part.hashes.Overlaps(shard->hashes)) continue;
      closing.push_back(Revoke(shard, part.session, parsed->token));
    }
  }
  co_return co_await AllOf(std::move(closing));
}

Future<void> Fences::Revoke(ShardPtr shard, std::int64_t session, std::string label_part) {
  const std::string key = SessionKey(session);
  const AskOptions fresh = {.prove_leadership = true};
  auto opened = co_await keys_.ReadInternal(shard, key, fresh);
  METASTORE_CO_CHECK(opened);
  if (opened->find(label_part) == std::string::npos) co_return absl::OkStatus();
  const std::string request = SessionRef(*shard, session);
  const auto closed = co_await router_.Ask(shard, "CloseSession", request, AskOptions());
  if (ErrorOf(closed) != Error::kSessionLost) co_return closed.status();

  // The server says the same during an election, and while another close has yet to commit.
  const absl::Status settled = co_await router_.Barrier(shard);
  METASTORE_CO_CHECK(settled);
  opened = co_await keys_.ReadInternal(shard, key, fresh);
  METASTORE_CO_CHECK(opened);
  if (opened->empty()) co_return absl::OkStatus();
  co_return MakeError(Error::kUnavailable,
                      fmt::format("shard {} has yet to end session {}", shard->id, session));
}

}  // namespace metastore::internal::oxia
