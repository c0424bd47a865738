#include "backends/etcd/reads.h"

#include <fmt/core.h>

#include <algorithm>
#include <iterator>
#include <map>
#include <set>
#include <span>
#include <utility>

#include "core/async.h"
#include "core/path.h"
#include "core/text.h"

namespace metastore::internal::etcd {
namespace {

using Found = Result<std::optional<Record>>;

// Reading this many keys costs about as much as a request that skips them.
constexpr std::int64_t kFirstListing = 128;
constexpr std::int64_t kLongestListing = 8192;

// A request can limit only the number of keys, so a scan learns their size as it goes.
constexpr std::int64_t kFirstPage = 8;
constexpr std::int64_t kLongestPage = 4096;
constexpr std::size_t kPageBytes = 2 << 20;

pb::Range& AddRange(pb::Txn& txn, std::string key) {
  pb::Range& range = *txn.add_then()->mutable_range();
  range.set_key(std::move(key));
  return range;
}

pb::Txn NextRangeOf(const KeyWalk& walk, std::int64_t limit) {
  pb::Txn txn;
  pb::Range& range = AddRange(txn, walk.from());
  range.set_end(walk.end());
  range.set_limit(limit);
  return txn;
}

const pb::Pair& OnlyPair(const pb::OperationReply& reply) {
  return reply.range().pairs().empty() ? pb::Pair::default_instance() : reply.range().pairs(0);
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

absl::StatusOr<std::int64_t> CounterValue(const pb::Pair& counter) {
  if (counter.version() == 0) return 0;
  const auto next = ParseNumber<std::int64_t>(Trim(counter.value()));
  if (next && *next >= 0) return *next;
  return MakeError(Error::kCorrupt,
                   fmt::format("etcd's key {} holds {}; set it to the next sequence number",
                               Quote(counter.key()), Quote(counter.value())));
}

// Fills in `results`, one for each path.
Future<void> GetSome(Session session, std::span<const std::string> paths,
                     std::span<Found> results) {
  pb::Txn txn;
  for (const std::string& path : paths) AddRange(txn, session.connection->layout().Key(path));
  auto reply = co_await session.connection->Transact(txn, Effect::kReads);

  if (paths.size() > 1 && IsWorthSplitting(reply.status())) {
    const std::size_t half = paths.size() / 2;
    std::vector<Future<void>> halves;
    halves.push_back(GetSome(session, paths.first(half), results.first(half)));
    halves.push_back(GetSome(session, paths.subspan(half), results.subspan(half)));
    auto both = AllOf(std::move(halves));
    co_return co_await both;
  }
  for (std::size_t i = 0; i < paths.size(); ++i) {
    if (!reply.ok()) {
      results[i] = reply.status();
      continue;
    }
    auto& pairs = *reply->mutable_replies(static_cast<int>(i))->mutable_range()->mutable_pairs();
    std::optional<Record> record;
    if (!pairs.empty()) record = TakeRecord(pairs[0], session.lease);
    results[i] = std::move(record);
  }
  co_return absl::OkStatus();
}

// A scan that started over would give records twice, so it waits out a change of member.
Future<pb::RangeReply> ReadPatiently(Session session, pb::Txn txn) {
  Connection& connection = *session.connection;
  Backoff backoff(std::chrono::milliseconds(20), std::chrono::milliseconds(500));
  while (true) {
    const absl::Status usable = co_await connection.Usable();
    METASTORE_CO_CHECK(usable);
    auto reply = co_await connection.Transact(txn, Effect::kReads);
    if (reply.ok()) co_return std::move(*reply->mutable_replies(0)->mutable_range());
    if (ErrorOf(reply) != Error::kUnavailable) co_return reply.status();
    static_cast<void>(co_await Sleep(connection.loop(), backoff.Next(connection.loop())));
  }
}

// Gives `handler` the records among `range`'s keys, each with its counter.
Future<void> Deliver(Session session, pb::RangeReply range, PageHandler handler) {
  if (range.pairs().empty()) co_return absl::OkStatus();
  const Layout& layout = session.connection->layout();
  pb::Txn txn;
  AddRange(txn, layout.CounterKey(layout.PathOf(range.pairs().begin()->key())))
      .set_end(layout.CounterKey(layout.PathOf(range.pairs().rbegin()->key())) + '\0');
  auto reading = ReadPatiently(session, std::move(txn));
  const auto found = co_await reading;
  METASTORE_CO_CHECK(found);
  std::map<std::string, std::int64_t, std::less<>> counters;
  for (const pb::Pair& counter : found->pairs()) {
    const auto next = CounterValue(counter);
    METASTORE_CO_CHECK(next);
    counters[counter.key().substr(layout.CounterKey("").size())] = *next;
  }

  for (auto pair = range.mutable_pairs()->begin(); pair != range.mutable_pairs()->end();) {
    std::vector<Entry> page;
    for (std::size_t bytes = 0; bytes < 2 * kPageBytes && pair != range.mutable_pairs()->end();
         ++pair) {
      const std::string_view path = layout.PathOf(pair->key());
      if (path == "/" || IsWithin(path, kOwnRoot)) continue;
      bytes += path.size() + pair->value().size();
      Entry& entry = page.emplace_back();
      entry.path = path;
      entry.next_sequence = PulsarsNextNumber(*pair);
      if (const auto counter = counters.find(path); counter != counters.end()) {
        entry.next_sequence = std::max(entry.next_sequence, counter->second);
      }
      entry.record = TakeRecord(*pair, session.lease);
    }
    if (page.empty()) break;
    auto handling = handler(std::move(page));
    const absl::Status handled = co_await handling;
    METASTORE_CO_CHECK(handled);
  }
  co_return absl::OkStatus();
}

// The part of a scan that is `path` itself.
Future<void> ScanTop(Session session, std::string path, PageHandler handler) {
  if (path != "/") {
    pb::Txn txn;
    AddRange(txn, session.connection->layout().Key(path));
    auto reading = ReadPatiently(session, std::move(txn));
    auto range = co_await reading;
    METASTORE_CO_CHECK(range);
    auto delivery = Deliver(session, *std::move(range), handler);
    co_return co_await delivery;
  }
  auto reading = ReadSequence(session, path);
  const auto sequence = co_await reading;
  if (!sequence.ok() || sequence->next == 0) co_return sequence.status();
  std::vector<Entry> page(1);
  page[0].path = path;
  page[0].record.stat = StatOf(sequence->counter_revision, 0, session.lease);
  page[0].next_sequence = sequence->next;
  auto handling = handler(std::move(page));
  co_return co_await handling;
}

}  // namespace

Future<Sequence> ReadSequence(Session session, std::string parent) {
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

Future<std::vector<Found>> Get(Session session, std::vector<std::string> paths) {
  std::vector<Found> results(paths.size());
  std::vector<Future<void>> requests;
  for (std::size_t first = 0; first < paths.size(); first += kMaxOperations) {
    const std::size_t count = std::min(kMaxOperations, paths.size() - first);
    requests.push_back(GetSome(session, std::span(paths).subspan(first, count),
                               std::span(results).subspan(first, count)));
  }
  auto all = AllOf(std::move(requests));
  const absl::Status done = co_await all;
  METASTORE_CO_CHECK(done);
  co_return std::move(results);
}

Future<std::vector<std::string>> Children(Session session, std::string path) {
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

Future<void> Scan(Session session, std::string path, PageHandler handler) {
  auto top = ScanTop(session, path, handler);
  absl::Status handled = co_await top;
  METASTORE_CO_CHECK(handled);

  KeyWalk walk(session.connection->layout().Below(path));
  std::int64_t limit = kFirstPage;
  auto reading = ReadPatiently(session, NextRangeOf(walk, limit));
  while (!walk.done()) {
    auto range = co_await reading;
    if (ErrorOf(range) == Error::kOverloaded && limit > kFirstPage) {
      // Large values came after small ones, and the reply was too long to take.
      limit = kFirstPage;
      reading = ReadPatiently(session, NextRangeOf(walk, limit));
      continue;
    }
    METASTORE_CO_CHECK(range);
    if (range->more() && !range->pairs().empty()) {
      walk.ResumeAt(range->pairs().rbegin()->key() + '\0', range->count());
      const auto fitting = static_cast<std::int64_t>(limit * kPageBytes / range->ByteSizeLong());
      limit = std::clamp<std::int64_t>(fitting, 2, std::min(limit * 4, kLongestPage));
    } else {
      walk.FinishRange();
    }
    // etcd reads the next page while the handler works on this one.
    if (!walk.done()) reading = ReadPatiently(session, NextRangeOf(walk, limit));
    auto delivery = Deliver(session, *std::move(range), handler);
    handled = co_await delivery;
    METASTORE_CO_CHECK(handled);
  }
  co_return absl::OkStatus();
}

}  // namespace metastore::internal::etcd
