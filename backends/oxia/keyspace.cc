#include "backends/oxia/keyspace.h"

#include <fmt/core.h>
#include <oxia.pb.h>

#include <algorithm>
#include <chrono>
#include <iterator>
#include <map>
#include <utility>

#include "backends/oxia/write_request.h"
#include "core/path.h"
#include "core/text.h"

namespace metastore::internal::oxia {
namespace {

namespace pb = wire::oxia;
using namespace std::chrono_literals;

// A fenced write costs a server several times what a plain one does. Up to this many at once, the
// round trip hides most of that.
constexpr std::size_t kMostWritesFencedBySession = 8;

// One shard's share of a call.
struct Share {
  Share() = default;

  // Where in the call each operation of the request stands.
  std::vector<std::size_t> places;
  std::optional<Future<std::string>> reply;
  HashRange hashes;
};

Item TakeItem(pb::GetResult& result) {
  Item item;
  if (result.has_key()) item.key = std::move(*result.mutable_key());
  if (result.has_value()) item.value = std::move(*result.mutable_value());
  item.meta = TakeMeta(*result.mutable_version());
  return item;
}

void NoteShard(Item& item, std::string_view key, const HashRange& shard) {
  item.shard = shard;
  item.placed = !shard.Contains(HashOf(key));
}

Found TakeFound(pb::GetResult& result, std::string_view key, const HashRange& shard) {
  if (result.outcome() == pb::OUTCOME_NO_KEY) return std::optional<Item>();
  if (result.outcome() != pb::OUTCOME_OK) return MalformedReply("Read");
  Item item = TakeItem(result);
  NoteShard(item, key, shard);
  return std::optional<Item>(std::move(item));
}

// A message of a RangeScan, or without `values` of a List.
absl::StatusOr<std::vector<Item>> ParsePage(const std::string& bytes, bool values) {
  std::vector<Item> items;
  if (values) {
    pb::ReadReply reply;
    if (!reply.ParseFromString(bytes)) return MalformedReply("RangeScan");
    for (pb::GetResult& result : *reply.mutable_results()) items.push_back(TakeItem(result));
  } else {
    pb::ListReply reply;
    if (!reply.ParseFromString(bytes)) return MalformedReply("List");
    for (std::string& key : *reply.mutable_keys()) items.emplace_back().key = std::move(key);
  }
  return items;
}

pb::RangeRequest RangeOf(const Shard& shard, const KeyRange& range) {
  pb::RangeRequest request;
  request.set_shard(shard.id);
  request.set_start(range.start);
  request.set_end(range.end);
  return request;
}

// Waits for all, and joins their lists.
Future<std::vector<std::string>> Join(std::vector<Future<std::vector<std::string>>> parts) {
  std::vector<std::string> all;
  absl::Status status;
  for (auto& part : parts) {
    auto list = co_await part;
    status.Update(list.status());
    if (list.ok()) std::ranges::move(*list, std::back_inserter(all));
  }
  METASTORE_CO_CHECK(status);
  co_return std::move(all);
}

Future<std::vector<std::string>> ParseKeys(Future<std::string> call) {
  const auto bytes = co_await call;
  METASTORE_CO_CHECK(bytes);
  pb::ListReply reply;
  if (!reply.ParseFromString(*bytes)) co_return MalformedReply("List");
  std::vector<std::string> keys;
  std::ranges::move(*reply.mutable_keys(), std::back_inserter(keys));
  co_return std::move(keys);
}

}  // namespace

absl::Status FenceClosed() {
  return MakeError(Error::kFenced, "the write's fence has been closed");
}

absl::Status SessionGone() {
  return MakeError(
      Error::kSessionLost,
      "Oxia no longer has the session: it expired, or the namespace was wiped or replaced");
}

absl::Status CannotFence() {
  return MakeError(Error::kUnsupported, "fenced writes need Oxia 0.15.3 or later");
}

Mutation Mutation::Delete(const Item& item) {
  Mutation mutation;
  mutation.key = item.key;
  mutation.remove = true;
  mutation.expected_version = item.meta.version;
  if (item.placed) mutation.route = item.shard.first;
  return mutation;
}

Future<std::vector<Found>> Keyspace::Read(std::vector<Lookup> lookups, GetOptions options) {
  std::vector<Share> shares(router_.shards().size());
  for (std::size_t i = 0; i < lookups.size(); ++i) shares[lookups[i].shard].places.push_back(i);
  for (std::size_t index = 0; index < shares.size(); ++index) {
    Share& share = shares[index];
    if (share.places.empty()) continue;
    const ShardPtr& shard = router_.shards()[index];
    share.hashes = shard->hashes;
    pb::ReadRequest request;
    request.set_shard(shard->id);
    for (const std::size_t place : share.places) {
      pb::Get& get = *request.add_gets();
      get.set_key(lookups[place].key.data(), lookups[place].key.size());
      get.set_with_value(options.values);
    }
    share.reply = router_.Ask(shard, "Read", request.SerializeAsString(),
                              {.prove_leadership = options.fresh});
  }

  std::vector<Found> results(lookups.size());
  pb::ReadReply reply;
  for (Share& share : shares) {
    if (!share.reply) continue;
    const auto bytes = co_await std::move(*share.reply);
    absl::Status status = bytes.status();
    if (status.ok() &&
        (!reply.ParseFromString(*bytes) || reply.results_size() != std::ssize(share.places))) {
      status = MalformedReply("Read");
    }
    for (int i = 0; const std::size_t place : share.places) {
      results[place] =
          status.ok() ? TakeFound(*reply.mutable_results(i++), lookups[place].key, share.hashes)
                      : status;
    }
  }
  co_return std::move(results);
}

Future<std::vector<Result<Meta>>> Keyspace::Write(std::vector<Mutation> mutations) {
  return diverted_to_ ? diverted_to_(std::move(mutations)) : Send(std::move(mutations));
}

Future<std::vector<Result<Meta>>> Keyspace::Send(std::vector<Mutation> mutations) {
  const bool in_session = mutations.size() <= kMostWritesFencedBySession &&
                          router_.loop().Now() >= session_fences_from_;
  std::vector<Share> shares(router_.shards().size());
  for (std::size_t i = 0; i < mutations.size(); ++i) {
    const std::optional<std::uint32_t> route = mutations[i].route;
    Share& share = shares[route ? router_.IndexOf(*route) : router_.IndexOf(mutations[i].key)];
    share.places.push_back(i);
  }
  std::vector<WriteRequest> requests;
  requests.reserve(shares.size());
  for (std::size_t index = 0; index < shares.size(); ++index) {
    Share& share = shares[index];
    if (share.places.empty()) continue;
    const ShardPtr& shard = router_.shards()[index];
    WriteRequest& request = requests.emplace_back(*shard);
    for (const std::size_t i : share.places) request.Add(mutations[i], in_session);
    share.reply = router_.Write(shard, request.Serialize());
  }

  std::vector<Result<Meta>> results(mutations.size());
  auto request = requests.begin();
  for (Share& share : shares) {
    if (!share.reply) continue;
    const auto bytes = co_await std::move(*share.reply);
    auto place = share.places.begin();
    for (Result<Meta>& result : request++->Results(bytes)) results[*place++] = std::move(result);
  }
  co_return std::move(results);
}

Future<Meta> Keyspace::WriteOne(Mutation mutation) {
  std::vector<Mutation> one;
  one.push_back(std::move(mutation));
  auto results = co_await Write(std::move(one));
  co_return std::move(results->front());
}

Future<Meta> Keyspace::Scribble(ShardPtr shard, Mutation put, std::int64_t times,
                                AskOptions options) {
  WriteRequest request(*shard);
  for (std::int64_t i = 0; i < times; ++i) request.Add(put, /*in_session=*/false);
  Mutation remove;
  remove.key = put.key;
  remove.remove = true;
  request.Add(remove, /*in_session=*/false);
  const auto bytes = co_await router_.Ask(shard, "Write", request.Serialize(), options);
  METASTORE_CO_CHECK(bytes);
  Result<Meta> last = std::move(request.Results(bytes)[static_cast<std::size_t>(times) - 1]);
  if (ErrorOf(last) == Error::kOutcomeUnknown) co_return MalformedReply("Write");
  co_return std::move(last);
}

Future<std::vector<std::string>> Keyspace::List(KeyRange range, bool fresh) {
  std::vector<Future<std::vector<std::string>>> parts;
  for (const ShardPtr& shard : router_.shards()) {
    parts.push_back(ParseKeys(router_.Ask(shard, "List", RangeOf(*shard, range).SerializeAsString(),
                                          {.prove_leadership = fresh})));
  }
  return Join(std::move(parts));
}

Future<std::vector<std::string>> Keyspace::ListInternal(std::vector<KeyRange> ranges,
                                                        HashRange hashes) {
  std::vector<Future<std::vector<std::string>>> parts;
  for (const ShardPtr& shard : router_.shards()) {
    if (!shard->hashes.Overlaps(hashes)) continue;
    for (const KeyRange& range : ranges) {
      pb::RangeRequest request = RangeOf(*shard, range);
      request.set_with_internal_keys(true);
      parts.push_back(
          ParseKeys(router_.Ask(shard, "List", request.SerializeAsString(), AskOptions())));
    }
  }
  return Join(std::move(parts));
}

Future<std::string> Keyspace::ReadInternal(ShardPtr shard, std::string_view key,
                                           AskOptions options) {
  pb::ReadRequest request;
  request.set_shard(shard->id);
  pb::Get& get = *request.add_gets();
  get.set_key(key.data(), key.size());
  get.set_with_value(true);
  const auto bytes = co_await router_.Ask(shard, "Read", request.SerializeAsString(), options);
  METASTORE_CO_CHECK(bytes);
  pb::ReadReply reply;
  if (!reply.ParseFromString(*bytes) || reply.results_size() != 1) co_return MalformedReply("Read");
  co_return reply.results(0).value();
}

// The deepest keys come last, just before the server's own.
Future<int> Keyspace::GreatestDepth() {
  pb::ReadRequest request;
  pb::Get& get = *request.add_gets();
  get.set_key("__oxia/");
  get.set_match(pb::Get::MATCH_LOWER);
  std::vector<Future<std::string>> calls;
  for (const ShardPtr& shard : router_.shards()) {
    request.set_shard(shard->id);
    calls.push_back(router_.Ask(shard, "Read", request.SerializeAsString(), AskOptions()));
  }
  int depth = 0;
  absl::Status status;
  for (Future<std::string>& call : calls) {
    const auto bytes = co_await call;
    pb::ReadReply reply;
    if (bytes.ok() && reply.ParseFromString(*bytes) && reply.results_size() == 1) {
      depth = std::max(depth, DepthOf(reply.results(0).key()));
    } else {
      status.Update(bytes.ok() ? MalformedReply("Read") : bytes.status());
    }
  }
  METASTORE_CO_CHECK(status);
  co_return depth;
}

Future<std::vector<std::string>> Keyspace::WithChildren(std::vector<std::string> paths,
                                                        bool fresh) {
  std::ranges::sort(paths, ChildrenComeFirst);
  std::map<std::string_view, std::vector<std::string>> families;
  for (const std::string& path : paths) families[ParentOf(path)].push_back(path);
  std::vector<Future<std::vector<std::string>>> parts;
  for (const auto& [parent, siblings] : families) {
    for (const ShardPtr& shard : router_.shards()) {
      parts.push_back(WithChildrenAt(shard, siblings, fresh));
    }
  }
  return Join(std::move(parts));
}

// The children of siblings lie side by side, so one listing answers for all. If it runs to more
// than a page, the next one starts at the first sibling that it has not reached.
Future<std::vector<std::string>> Keyspace::WithChildrenAt(ShardPtr shard,
                                                          std::vector<std::string> siblings,
                                                          bool fresh) {
  std::vector<std::string> found;
  for (auto next = siblings.begin(); next != siblings.end();) {
    const absl::Status proven = co_await router_.Prove(shard, std::exchange(fresh, false));
    METASTORE_CO_CHECK(proven);
    const KeyRange range(LevelBelow(*next, 1).start, LevelBelow(siblings.back(), 1).end);
    const std::string address = shard->leader;
    auto stream = router_.Listen(*shard, "List", RangeOf(*shard, range).SerializeAsString());
    METASTORE_CO_CHECK(stream);
    const auto first = next;
    while (next == first) {
      const auto page = co_await stream->Read();
      if (!*page && stream->status().ok()) co_return std::move(found);
      if (!*page) co_return router_.Explain(*shard, address, stream->status());
      pb::ListReply reply;
      if (!reply.ParseFromString(**page)) co_return MalformedReply("List");
      for (const std::string& key : reply.keys()) {
        if (key.ends_with('/')) continue;
        const std::string_view parent = ParentOf(key);
        while (next != siblings.end() && ChildrenComeFirst(*next, parent)) ++next;
        if (next != siblings.end() && *next == parent) found.push_back(*next++);
      }
    }
  }
  co_return std::move(found);
}

// What is left to scan of one shard.
struct Keyspace::Cursor {
  ShardPtr shard;
  KeyRange range;
  // The key at the start of the range has been given already.
  bool resumed = false;
  bool handler_failed = false;
};

Future<void> Keyspace::Scan(KeyRange range, bool values, ItemHandler handler) {
  std::vector<Cursor> cursors;
  for (const ShardPtr& shard : router_.shards()) cursors.push_back({shard, range});
  Backoff backoff(kRequestRetry);
  while (!cursors.empty()) {
    Cursor cursor = std::move(cursors.back());
    cursors.pop_back();
    const absl::Status status = co_await ScanShard(&cursor, values, &handler);
    if (status.ok()) continue;
    if (cursor.handler_failed || ErrorOf(status) != Error::kUnavailable) co_return status;
    const absl::Status paused = co_await router_.Pause(backoff.Next(router_.loop()));
    METASTORE_CO_CHECK(paused);
    // The shard itself, or the halves of its split.
    for (const ShardPtr& heir : router_.shards()) {
      if (!heir->hashes.Overlaps(cursor.shard->hashes)) continue;
      cursors.push_back({heir, cursor.range, cursor.resumed});
    }
  }
  co_return absl::OkStatus();
}

Future<void> Keyspace::ScanShard(Cursor* cursor, bool values, const ItemHandler* handler) {
  const absl::Status proven = co_await router_.Prove(cursor->shard, false);
  METASTORE_CO_CHECK(proven);
  Shard& shard = *cursor->shard;
  const std::string address = shard.leader;
  auto stream = router_.Listen(shard, values ? "RangeScan" : "List",
                               RangeOf(shard, cursor->range).SerializeAsString());
  METASTORE_CO_CHECK(stream);
  while (true) {
    const auto page = co_await stream->Read();
    if (!*page && stream->status().ok()) co_return absl::OkStatus();
    if (!*page) co_return router_.Explain(shard, address, stream->status());
    auto items = ParsePage(**page, values);
    METASTORE_CO_CHECK(items);
    std::erase_if(*items, [&](const Item& item) {
      return cursor->resumed && item.key == cursor->range.start;
    });
    if (items->empty()) continue;
    for (Item& item : *items) NoteShard(item, item.key, shard.hashes);
    cursor->range.start = items->back().key;
    cursor->resumed = true;
    const absl::Status handled = co_await (*handler)(*std::move(items));
    cursor->handler_failed = !handled.ok();
    METASTORE_CO_CHECK(handled);
    // Pages may be ready faster than we take them, and heartbeats need the loop too.
    const absl::Status yielded = co_await router_.Pause(0ms);
    METASTORE_CO_CHECK(yielded);
  }
}

// Oxia does not say which order a namespace has. But it keeps its term under a key that falls
// in this range only in the "natural" order, where listings of children would come back empty.
Future<void> Keyspace::CheckKeyOrder() {
  if (router_.legacy()) co_return absl::OkStatus();
  std::vector<KeyRange> ranges(1, KeyRange("__oxia/t/", "__oxia/u"));
  const auto keys = co_await ListInternal(std::move(ranges), router_.shards().front()->hashes);
  METASTORE_CO_CHECK(keys);
  if (keys->empty()) co_return absl::OkStatus();
  co_return MakeError(Error::kUnsupported,
                      "the namespace sorts its keys in natural order, in which Oxia loses track of "
                      "sessions; use one with keySorting: hierarchical");
}

}  // namespace metastore::internal::oxia
