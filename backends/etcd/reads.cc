#include "backends/etcd/reads.h"

#include <fmt/core.h>

#include <algorithm>
#include <iterator>
#include <map>
#include <set>
#include <span>
#include <utility>

#include "backends/etcd/leases.h"
#include "core/async.h"
#include "core/path.h"
#include "core/text.h"

namespace metastore::internal::etcd {
namespace {

using Found = Result<std::optional<Record>>;

// Reading this many keys costs about as much as a request that skips them.
constexpr std::int64_t kFirstListing = 128;
constexpr std::int64_t kLongestListing = 8192;

pb::Range& AddRange(pb::Txn& txn, std::string key) {
  pb::Range& range = *txn.add_then()->mutable_range();
  range.set_key(std::move(key));
  return range;
}

const pb::Pair& OnlyPair(const pb::OperationReply& reply) {
  return reply.range().pairs().empty() ? pb::Pair::default_instance() : reply.range().pairs(0);
}

// Fills in `results`, one for each key.
Future<void> GetSome(SessionContext session, std::span<const std::string> keys,
                     std::span<Found> results) {
  pb::Txn txn;
  for (const std::string& key : keys) AddRange(txn, key);
  auto reply = co_await session.connection->Transact(txn, Effect::kReads);

  if (keys.size() > 1 && IsWorthSplitting(reply.status())) {
    const std::size_t half = keys.size() / 2;
    std::vector<Future<void>> halves;
    halves.push_back(GetSome(session, keys.first(half), results.first(half)));
    halves.push_back(GetSome(session, keys.subspan(half), results.subspan(half)));
    auto both = AllOf(std::move(halves));
    co_return co_await both;
  }
  for (std::size_t i = 0; i < keys.size(); ++i) {
    if (!reply.ok()) {
      results[i] = AboutKey(reply.status(), "read", keys[i]);
      continue;
    }
    auto& pairs = *reply->mutable_replies(static_cast<int>(i))->mutable_range()->mutable_pairs();
    std::optional<Record> record;
    if (!pairs.empty()) {
      session.connection->history().NotePut(keys[i], pairs[0].mod_revision());
      record = TakeRecord(pairs[0], session.lease);
    }
    results[i] = std::move(record);
  }
  co_return absl::OkStatus();
}

// Fills in `replies`, one for each range.
Future<void> ReadSomeRanges(SessionContext session, std::span<const pb::Range> ranges,
                            std::span<pb::RangeReply> replies) {
  pb::Txn txn;
  for (const pb::Range& range : ranges) *txn.add_then()->mutable_range() = range;
  auto reply = co_await session.connection->Transact(txn, Effect::kReads);
  if (ranges.size() > 1 && ErrorOf(reply) == Error::kInvalidArgument) {
    const std::size_t half = ranges.size() / 2;
    std::vector<Future<void>> halves;
    halves.push_back(ReadSomeRanges(session, ranges.first(half), replies.first(half)));
    halves.push_back(ReadSomeRanges(session, ranges.subspan(half), replies.subspan(half)));
    auto both = AllOf(std::move(halves));
    co_return co_await both;
  }
  METASTORE_CO_CHECK(reply);
  int index = 0;
  for (pb::RangeReply& each : replies) each.Swap(reply->mutable_replies(index++)->mutable_range());
  co_return absl::OkStatus();
}

// Has `read` fill in `results`, one for each of `items`, in as few transactions as etcd allows.
template <typename Item, typename Answer, typename Read>
Future<void> ReadInChunks(const SessionContext& session, const std::vector<Item>& items,
                          std::vector<Answer>& results, Read read) {
  std::vector<Future<void>> requests;
  for (std::size_t first = 0; first < items.size(); first += kMaxOperations) {
    const std::size_t count = std::min(kMaxOperations, items.size() - first);
    requests.push_back(read(session, std::span(items).subspan(first, count),
                            std::span(results).subspan(first, count)));
  }
  return AllOf(std::move(requests));
}

}  // namespace

pb::Range RangeOf(std::string key, std::string end) {
  pb::Range range;
  range.set_key(std::move(key));
  range.set_end(std::move(end));
  return range;
}

pb::Txn NextRangeOf(const KeyWalk& walk, std::int64_t limit) {
  pb::Txn txn;
  pb::Range& range = AddRange(txn, walk.from());
  range.set_end(walk.end());
  range.set_limit(limit);
  return txn;
}

Record TakeRecord(pb::Pair& pair, std::int64_t own_lease) {
  Record record;
  record.value = std::move(*pair.mutable_value());
  record.stat = StatOf(pair.mod_revision(), pair.lease(), own_lease);
  return record;
}

// Pulsar draws a number by emptying the parent, and numbers by the parent's version.
std::int64_t PulsarsNextNumber(const pb::Pair& parent) {
  return parent.value().empty() && parent.lease() == 0 ? parent.version() : 0;
}

absl::StatusOr<std::int64_t> ParseCounter(std::string_view key, std::string_view value) {
  const auto next = ParseNumber<std::int64_t>(Trim(value));
  if (next && *next >= 0) return *next;
  return MakeError(Error::kCorrupt,
                   fmt::format("etcd's key {} holds {}; set it to the next sequence number",
                               Quote(key), Quote(value)));
}

absl::StatusOr<std::int64_t> CounterValue(const pb::Pair& counter) {
  if (counter.version() == 0) return 0;
  return ParseCounter(counter.key(), counter.value());
}

Future<std::vector<pb::RangeReply>> ReadRanges(SessionContext session,
                                               std::vector<pb::Range> ranges) {
  std::vector<pb::RangeReply> replies(ranges.size());
  const absl::Status done = co_await ReadInChunks(session, ranges, replies, ReadSomeRanges);
  METASTORE_CO_CHECK(done);
  co_return std::move(replies);
}

Future<void> NameOwners(SessionContext session, std::vector<Stat*> stats) {
  std::map<std::int64_t, std::vector<Stat*>> by_lease;
  for (Stat* stat : stats) {
    const auto lease = static_cast<std::int64_t>(stat->session);
    if (session.leases->Holds(lease)) {
      *stat = StatOf(stat->revision, session.lease, session.lease);
    } else {
      by_lease[lease].push_back(stat);
    }
  }
  std::vector<pb::Range> ranges;
  ranges.reserve(by_lease.size());
  for (const auto& each : by_lease) {
    ranges.push_back(RangeOf(session.connection->layout().OwnerKey(each.first)));
  }
  auto reading = ReadRanges(session, std::move(ranges));
  const auto owners = co_await reading;
  METASTORE_CO_CHECK(owners);
  auto owner = owners->begin();
  for (const auto& each : by_lease) {
    const auto& pairs = (owner++)->pairs();
    // Without one, the lease is some other client's own, or has just ended.
    const auto id = pairs.empty() ? std::nullopt : ParseNumber<SessionId>(pairs[0].value());
    for (Stat* stat : each.second) stat->session = id.value_or(stat->session);
  }
  co_return absl::OkStatus();
}

Future<Sequence> ReadSequence(SessionContext session, std::string parent) {
  const Layout& layout = session.connection->layout();
  pb::Txn txn;
  AddRange(txn, layout.Key(parent));
  AddRange(txn, layout.CounterKey(parent));
  const auto reply = co_await session.connection->Transact(txn, Effect::kReads);
  METASTORE_CO_CHECK(reply);
  const pb::Pair& record = OnlyPair(reply->replies(0));
  const pb::Pair& counter = OnlyPair(reply->replies(1));
  const auto counted = CounterValue(counter);
  METASTORE_CO_CHECK(counted);

  Sequence sequence;
  sequence.next = std::max(*counted, PulsarsNextNumber(record));
  sequence.counter_revision = counter.mod_revision();
  sequence.parent_version = record.version();
  co_return sequence;
}

Future<std::vector<Found>> GetKeys(SessionContext session, std::vector<std::string> keys) {
  std::vector<Found> results(keys.size());
  absl::Status done = co_await ReadInChunks(session, keys, results, GetSome);
  METASTORE_CO_CHECK(done);

  std::vector<Stat*> unnamed;
  for (Found& found : results) {
    if (found.ok() && *found && MayBeExtraLease((*found)->stat.session)) {
      unnamed.push_back(&(*found)->stat);
    }
  }
  if (!unnamed.empty()) done = co_await NameOwners(session, std::move(unnamed));
  METASTORE_CO_CHECK(done);
  co_return std::move(results);
}

Future<std::vector<Found>> Get(SessionContext session, std::vector<std::string> paths) {
  const Layout& layout = session.connection->layout();
  std::vector<std::string> keys;
  keys.reserve(paths.size());
  for (const std::string& path : paths) keys.push_back(layout.RecordKey(path));
  auto results = co_await GetKeys(session, std::move(keys));
  METASTORE_CO_CHECK(results);
  for (std::size_t i = 0; i < paths.size(); ++i) {
    // The usual role covers "PREFIX/" and not "PREFIX". That key is then no part of the store.
    if (paths[i] == "/" && ErrorOf((*results)[i]) == Error::kPermissionDenied) {
      (*results)[i] = std::optional<Record>();
    }
  }
  co_return std::move(results);
}

Future<std::vector<std::string>> Children(SessionContext session, std::string path) {
  const std::string below = session.connection->layout().Below(path);
  std::set<std::string> names;
  std::int64_t limit = kFirstListing;
  std::int64_t revision = 0;
  for (KeyWalk walk(below); !walk.done();) {
    pb::Txn txn = NextRangeOf(walk, limit);
    txn.mutable_then(0)->mutable_range()->set_keys_only(true);
    // All pages show one moment.
    txn.mutable_then(0)->mutable_range()->set_revision(revision);
    const auto reply = co_await session.connection->Transact(txn, Effect::kReads);
    METASTORE_CO_CHECK(reply);
    if (revision == 0) revision = reply->header().revision();

    const pb::RangeReply& range = reply->replies(0).range();
    const std::int64_t known = std::ssize(names);
    for (const pb::Pair& pair : range.pairs()) names.emplace(ChildName(below, pair.key()));
    if (!range.more() || range.pairs().empty()) {
      walk.FinishRange();
      continue;
    }
    walk.ResumeAt(NextKeyToList(below, range.pairs().rbegin()->key()), range.count());
    const bool mostly_children = (std::ssize(names) - known) * 4 >= limit;
    limit = mostly_children ? std::min(limit * 4, kLongestListing) : kFirstListing;
  }
  // Another client's key may end in a slash.
  names.erase("");
  if (path == ParentOf(kOwnRoot)) names.erase(std::string(NameOf(kOwnRoot)));
  co_return std::vector<std::string>(names.begin(), names.end());
}

}  // namespace metastore::internal::etcd
