// Each shard expires a client's session by itself, so the client may go on writing to one shard
// after its member record has gone from another. The labels of Oxia's sessions say whose they are,
// so we can find what is left of such a client, fences included, and close it.
#include "backends/oxia/shut_out.h"

#include <fmt/core.h>
#include <oxia.pb.h>

#include <set>
#include <utility>
#include <vector>

#include "core/text.h"

namespace metastore::internal::oxia {
namespace {

namespace pb = wire::oxia;

// One of Oxia's sessions, under which a session of ours writes.
struct WriterSession {
  ShardPtr shard;
  std::int64_t id = 0;
  WriterLabel label;
};

using WriterSessions = std::vector<WriterSession>;

// One snapshot of the shard. The barrier comes first, so that it shows every earlier commit.
Future<WriterSessions> ListOn(Router* router, ShardPtr shard) {
  const absl::Status proven = co_await router->Prove(shard, /*fresh=*/true);
  METASTORE_CO_CHECK(proven);
  pb::RangeRequest request;
  request.set_shard(shard->id);
  request.set_start(std::string(kSessionPrefix));
  request.set_end(request.start() + '/');
  request.set_with_internal_keys(true);
  const AskOptions options = {.prove_leadership = true};
  const auto bytes = co_await router->Ask(shard, "RangeScan", request.SerializeAsString(), options);
  METASTORE_CO_CHECK(bytes);
  pb::ReadReply reply;
  if (!reply.ParseFromString(*bytes)) co_return MalformedReply("RangeScan");
  WriterSessions writers;
  for (const pb::GetResult& result : reply.results()) {
    if (!result.key().starts_with(kSessionPrefix)) continue;
    const auto id = ParseNumber<std::int64_t>(result.key().substr(kSessionPrefix.size()), 16);
    const std::optional<WriterLabel> label = ParseWriterLabel(result.value());
    if (id && label) writers.push_back({shard, *id, *label});
  }
  co_return std::move(writers);
}

Future<WriterSessions> ListAll(Router* router) {
  std::vector<Future<WriterSessions>> listings;
  for (const ShardPtr& shard : router->shards()) listings.push_back(ListOn(router, shard));
  WriterSessions all;
  absl::Status status;
  for (Future<WriterSessions>& listing : listings) {
    const auto some = co_await listing;
    status.Update(some.status());
    if (some.ok()) all.insert(all.end(), some->begin(), some->end());
  }
  METASTORE_CO_CHECK(status);
  co_return std::move(all);
}

// Takes out of `owners` those that have their own session on the shard of their member record.
void DropMembers(const WriterSessions& writers, std::set<SessionId>& owners) {
  for (const WriterSession& writer : writers) {
    const SessionId owner = writer.label.owner;
    if (!writer.label.is_fence && writer.shard->hashes.Contains(HashOf(MemberPath(owner)))) {
      owners.erase(owner);
    }
  }
}

Future<void> RevokeAll(Fences* fences, const WriterSessions& writers,
                       const std::set<SessionId>& owners) {
  std::vector<Future<void>> closing;
  for (const WriterSession& writer : writers) {
    if (!owners.contains(writer.label.owner)) continue;
    const std::string label_part = fmt::format("#{:016x}", writer.label.owner);
    closing.push_back(fences->Revoke(writer.shard, writer.id, label_part));
  }
  return AllOf(std::move(closing));
}

// An owner can open fences on a shard until its own session there has ended, which the first pass
// sees to. The second finds the fences that it opened meanwhile.
Future<void> ShutOut(Router* router, Fences* fences, WriterSessions writers,
                     std::set<SessionId> owners) {
  if (owners.empty()) co_return absl::OkStatus();
  const absl::Status closed = co_await RevokeAll(fences, writers, owners);
  METASTORE_CO_CHECK(closed);
  const auto latecomers = co_await ListAll(router);
  METASTORE_CO_CHECK(latecomers);
  co_return co_await RevokeAll(fences, *latecomers, owners);
}

}  // namespace

// A client that is only connecting has no member record either, and it must be left alone: by the
// time that our request arrived it could hold a lock. So we go by the session that the record is
// bound to, which a client opens before any other. If a client has some session in one listing and
// lacks that one in a later listing, it has lost it for good.
Future<void> ShutOutFormerMembers(Router* router, Fences* fences) {
  auto writers = co_await ListAll(router);
  METASTORE_CO_CHECK(writers);
  std::set<SessionId> former;
  for (const WriterSession& writer : *writers) former.insert(writer.label.owner);
  DropMembers(*writers, former);
  if (former.empty()) co_return absl::OkStatus();

  writers = co_await ListAll(router);
  METASTORE_CO_CHECK(writers);
  DropMembers(*writers, former);
  co_return co_await ShutOut(router, fences, *std::move(writers), std::move(former));
}

Future<void> ShutOutSession(Router* router, Fences* fences, SessionId session) {
  auto writers = co_await ListAll(router);
  METASTORE_CO_CHECK(writers);
  std::set<SessionId> owners;
  owners.insert(session);
  co_return co_await ShutOut(router, fences, *std::move(writers), std::move(owners));
}

}  // namespace metastore::internal::oxia
