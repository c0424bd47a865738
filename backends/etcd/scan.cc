#include "backends/etcd/scan.h"

#include <fmt/core.h>

#include <algorithm>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <utility>

#include "backends/etcd/leases.h"
#include "backends/etcd/other_counters.h"
#include "backends/etcd/reads.h"
#include "core/async.h"
#include "core/path.h"
#include "core/text.h"

namespace metastore::internal::etcd {
namespace {

// A request can limit only the number of keys, so a scan learns their size as it goes.
constexpr std::int64_t kFirstPage = 8;
constexpr std::int64_t kLongestPage = 4096;
constexpr std::size_t kPageBytes = 2 << 20;

bool IsSkipped(std::string_view path, std::span<const std::string> skip) {
  return std::ranges::any_of(skip, [&](const std::string& root) { return IsWithin(path, root); });
}

pb::Range Counting(std::string key, std::string end = "") {
  pb::Range range = RangeOf(std::move(key), std::move(end));
  range.set_count_only(true);
  return range;
}

pb::Txn Reading(pb::Range range) {
  pb::Txn txn;
  *txn.add_then()->mutable_range() = std::move(range);
  return txn;
}

// The URL's keys that do not start with "PREFIX/": the prefix itself, or all others if it is empty.
std::vector<pb::Range> CountingOutsiders(const Layout& layout) {
  if (!layout.prefix().empty()) return {Counting(layout.prefix())};
  return {Counting(std::string(kZeroByte), "/"), Counting(EndOf("/"), std::string(kZeroByte))};
}

// False if the role ends at "PREFIX/". The other keys then belong to someone else.
Future<bool> MayReadOutsiders(SessionContext session) {
  auto reading = ReadRanges(session, CountingOutsiders(session.connection->layout()));
  const auto counts = co_await reading;
  if (ErrorOf(counts) == Error::kPermissionDenied) co_return false;
  METASTORE_CO_CHECK(counts);
  co_return true;
}

// One scan. It outlives its coroutines, except for a read ahead, which is why that one is static.
class Scanner {
 public:
  Scanner(SessionContext session, ScanOptions options, PageHandler handler)
      : session_(std::move(session)), options_(options), handler_(std::move(handler)) {}

  Future<void> Run(std::string path) {
    if (options_.census) {
      const absl::Status read = co_await others_.emplace(session_, path).ReadOuter();
      METASTORE_CO_CHECK(read);
    }
    auto top = path == "/" ? ScanRoot() : ScanOne(path);
    absl::Status status = co_await top;
    if (status.ok()) status = co_await Walk(layout().Below(path));
    if (status.ok() && others_) status = co_await DeliverLone();
    if (!status.ok() || !options_.census || path != "/") co_return status;

    const auto may_read = co_await MayReadOutsiders(session_);
    METASTORE_CO_CHECK(may_read);
    if (!*may_read) {
      session_.connection->log().Warn(
          fmt::format("this user's role in etcd ends at the keys that start with {}, so no others "
                      "are taken as part of the store",
                      Quote(layout().Below("/"))));
    } else if (layout().prefix().empty()) {
      status = co_await Walk("");
    }
    co_return status;
  }

 private:
  struct Page {
    Page() = default;

    pb::RangeReply range;
    std::int64_t revision = 0;
  };

  const Layout& layout() const { return session_.connection->layout(); }

  // A scan that started over would give records twice, so it waits out a change of member.
  template <typename T>
  static Future<T> Patiently(SessionContext session, std::function<Future<T>()> attempt) {
    Connection& connection = *session.connection;
    Backoff backoff(kRequestRetry);
    while (true) {
      const absl::Status usable = co_await connection.Usable();
      METASTORE_CO_CHECK(usable);
      Result<T> result = co_await attempt();
      if (ErrorOf(result) != Error::kUnavailable) co_return std::move(result);
      static_cast<void>(co_await Sleep(connection.loop(), backoff.Next(connection.loop())));
    }
  }

  static Future<Page> Read(SessionContext session, pb::Txn txn) {
    auto reading = Patiently<pb::TxnReply>(
        session, [&] { return session.connection->Transact(txn, Effect::kReads); });
    auto reply = co_await reading;
    METASTORE_CO_CHECK(reply);
    Page page;
    page.range.Swap(reply->mutable_replies(0)->mutable_range());
    page.revision = reply->header().revision();
    co_return std::move(page);
  }

  Future<void> ScanRoot() {
    auto counting = ReadSequence(session_, "/");
    const auto sequence = co_await counting;
    METASTORE_CO_CHECK(sequence);
    std::vector<Entry> entries(1);
    Entry& root = entries[0];
    root.path = "/";
    root.record.stat = StatOf(sequence->counter_revision, 0, session_.lease);
    root.next_sequence = sequence->next;
    if (options_.census) {
      const std::vector<std::string> paths(1, root.path);
      const auto records = co_await Get(session_, paths);
      METASTORE_CO_CHECK(records);
      const auto& found = records->front();
      METASTORE_CO_CHECK(found);
      if (*found) root.record = **found;
      others_->Apply(entries);
    }
    if (root.next_sequence == 0 && root.record.value.empty()) co_return absl::OkStatus();
    co_return co_await Hand(std::move(entries));
  }

  Future<void> ScanOne(std::string path) {
    const std::string key = layout().Key(path);
    auto reading = Read(session_, Reading(RangeOf(key)));
    auto page = co_await reading;
    METASTORE_CO_CHECK(page);
    auto delivery = Deliver(*std::move(page), key, key + '\0');
    co_return co_await delivery;
  }

  // Goes through the keys that start with `below`. If that is empty, it leaves out those that
  // start with a slash.
  Future<void> Walk(std::string below) {
    KeyWalk walk(below);
    std::int64_t limit = kFirstPage;
    auto reading = Read(session_, NextRangeOf(walk, limit));
    while (!walk.done()) {
      auto page = co_await reading;
      if (ErrorOf(page) == Error::kOverloaded && limit > kFirstPage) {
        // Large values came after small ones, and the reply was too long to take.
        limit = kFirstPage;
        reading = Read(session_, NextRangeOf(walk, limit));
        continue;
      }
      METASTORE_CO_CHECK(page);
      const std::string from = walk.from();
      pb::RangeReply& range = page->range;
      if (range.more() && !range.pairs().empty()) {
        walk.ResumeAt(KeyAfter(range.pairs().rbegin()->key(), below), range.count());
        const auto fitting = static_cast<std::int64_t>(limit * kPageBytes / range.ByteSizeLong());
        limit = std::clamp<std::int64_t>(fitting, 2, std::min(limit * 4, kLongestPage));
      } else {
        walk.FinishRange();
      }
      // etcd reads the next page while the handler works on this one.
      if (!walk.done()) reading = Read(session_, NextRangeOf(walk, limit));
      auto delivery = below.empty() ? DeliverOutsiders(*std::move(page))
                                    : Deliver(*std::move(page), from, walk.from());
      const absl::Status handled = co_await delivery;
      METASTORE_CO_CHECK(handled);
    }
    co_return absl::OkStatus();
  }

  // Where a walk goes on: past the rest of a subtree that it leaves out, once it is inside one.
  std::string KeyAfter(const std::string& key, const std::string& below) const {
    if (below.empty() && key.starts_with('/')) return EndOf("/");
    for (const std::string& root : options_.skip) {
      const std::string inside = layout().Below(root);
      if (inside.size() > below.size() && key.starts_with(inside)) return EndOf(inside);
    }
    return key + '\0';
  }

  bool Wants(std::string_view path) const {
    // Without a census, the key "PREFIX/" has no name.
    const bool unnamed = path == "//" && !options_.census && !layout().prefix().empty();
    return path != "/" && !unnamed && !IsWithin(path, kOwnRoot) && !IsSkipped(path, options_.skip);
  }

  // The page has what was wanted of the keys from `from` up to `end`. Adds their counters.
  Future<void> Deliver(Page page, std::string from, std::string end) {
    const std::size_t prefix = layout().prefix().size();
    auto reading = Read(session_, Reading(RangeOf(layout().CounterKey(from.substr(prefix)),
                                                  layout().CounterKey(end.substr(prefix)))));
    const auto counters = co_await reading;
    METASTORE_CO_CHECK(counters);
    std::map<std::string, Entry, std::less<>> parents;
    std::map<std::string, std::int64_t, std::less<>> created;
    for (const pb::Pair& counter : counters->range.pairs()) {
      const std::string path = counter.key().substr(layout().CounterKey("").size());
      if (!Wants(path)) continue;
      const auto next = CounterValue(counter);
      METASTORE_CO_CHECK(next);
      Entry& parent = parents[path];
      parent.path = path;
      parent.record.stat = StatOf(counter.mod_revision(), 0, session_.lease);
      parent.next_sequence = *next;
      created[path] = counter.create_revision();
    }

    if (others_) {
      auto gathering = Patiently<void>(session_, [&] { return others_->ReadInner(page.range); });
      const absl::Status gathered = co_await gathering;
      METASTORE_CO_CHECK(gathered);
    }

    std::vector<Entry> entries = TakeEntries(page.range);
    for (Entry& entry : entries) {
      if (const auto parent = parents.extract(entry.path)) {
        entry.next_sequence = std::max(entry.next_sequence, parent.mapped().next_sequence);
      }
    }
    for (auto& [path, parent] : parents) {
      // A counter that is newer than the page may have a parent that is newer too.
      if (created.at(path) <= page.revision) entries.push_back(std::move(parent));
    }
    if (others_) others_->Apply(entries);
    co_return co_await Hand(std::move(entries));
  }

  Future<void> DeliverLone() {
    auto taking = Patiently<std::vector<Entry>>(session_, [&] { return others_->TakeLone(); });
    auto entries = co_await taking;
    METASTORE_CO_CHECK(entries);
    std::erase_if(*entries, [&](const Entry& entry) { return !Wants(entry.path); });
    co_return co_await Hand(*std::move(entries));
  }

  Future<void> DeliverOutsiders(Page page) {
    std::vector<Entry> entries = TakeEntries(page.range);
    std::erase_if(entries, [](const Entry& entry) { return entry.path.starts_with('/'); });
    return Hand(std::move(entries));
  }

  std::vector<Entry> TakeEntries(pb::RangeReply& range) const {
    std::vector<Entry> entries;
    for (pb::Pair& pair : *range.mutable_pairs()) {
      std::string path = layout().PathOf(pair.key());
      if (!Wants(path)) continue;
      Entry& entry = entries.emplace_back();
      entry.path = std::move(path);
      entry.next_sequence = PulsarsNextNumber(pair);
      entry.record = TakeRecord(pair, session_.lease);
    }
    return entries;
  }

  // Gives the entries to the handler, a few megabytes at a time.
  Future<void> Hand(std::vector<Entry> entries) {
    std::vector<Stat*> unnamed;
    for (Entry& entry : entries) {
      if (MayBeExtraLease(entry.record.stat.session)) unnamed.push_back(&entry.record.stat);
    }
    if (!unnamed.empty()) {
      auto naming = Patiently<void>(session_, [&] { return NameOwners(session_, unnamed); });
      const absl::Status named = co_await naming;
      METASTORE_CO_CHECK(named);
    }
    for (auto entry = entries.begin(); entry != entries.end();) {
      std::vector<Entry> some;
      for (std::size_t bytes = 0; bytes < 2 * kPageBytes && entry != entries.end(); ++entry) {
        bytes += entry->path.size() + entry->record.value.size();
        some.push_back(std::move(*entry));
      }
      auto handling = handler_(std::move(some));
      const absl::Status handled = co_await handling;
      METASTORE_CO_CHECK(handled);
    }
    co_return absl::OkStatus();
  }

  SessionContext session_;
  ScanOptions options_;
  PageHandler handler_;
  // In a census.
  std::optional<OtherCounters> others_;
};

// The counters outside `skip` whose parents have no key.
Future<std::int64_t> CountLoneCounters(SessionContext session, std::span<const std::string> skip) {
  const Layout& layout = session.connection->layout();
  std::int64_t lone = 0;
  for (KeyWalk walk(layout.CounterKey("/")); !walk.done();) {
    const pb::Txn txn = NextRangeOf(walk, kLongestPage);
    const auto reply = co_await session.connection->Transact(txn, Effect::kReads);
    METASTORE_CO_CHECK(reply);
    const pb::RangeReply& range = reply->replies(0).range();
    std::vector<pb::Range> parents;
    for (const pb::Pair& counter : range.pairs()) {
      const std::string path = counter.key().substr(layout.CounterKey("").size());
      if (path != "/" && !IsSkipped(path, skip)) parents.push_back(Counting(layout.Key(path)));
    }
    const auto counts = co_await ReadRanges(session, std::move(parents));
    METASTORE_CO_CHECK(counts);
    lone += std::ranges::count(*counts, 0, &pb::RangeReply::count);
    if (range.more() && !range.pairs().empty()) {
      walk.ResumeAt(range.pairs().rbegin()->key() + '\0', range.count());
    } else {
      walk.FinishRange();
    }
  }
  co_return lone;
}

// Adds the ranges of the names that are `root` or lie below it.
void AddCountingWithin(std::vector<pb::Range>& ranges, const Layout& layout,
                       const std::string& root) {
  const std::string below = layout.Below(root);
  ranges.push_back(Counting(layout.RecordKey(root)));
  ranges.push_back(Counting(below, EndOf(below)));
  // The key for "///", which lies below "//", is a slash shorter than its name.
  if (layout.RecordKey(root) != layout.Key(root)) ranges.push_back(Counting(layout.Key(root)));
}

}  // namespace

Future<void> Scan(SessionContext session, std::string path, ScanOptions options,
                  PageHandler handler) {
  Scanner scanner(std::move(session), options, std::move(handler));
  co_return co_await scanner.Run(std::move(path));
}

Future<std::int64_t> Count(SessionContext session, std::vector<std::string> skip) {
  const Layout& layout = session.connection->layout();
  if (IsSkipped("/", skip)) co_return 0;
  std::erase_if(skip, [](const std::string& root) { return root.empty() || IsPrivate(root); });
  skip.emplace_back(kPrivateRoot);
  Result<bool> with_outsiders = false;
  if (layout.prefix().empty()) with_outsiders = co_await MayReadOutsiders(session);
  METASTORE_CO_CHECK(with_outsiders);

  // The counts of the first ranges add up, and those of the rest are taken away.
  std::vector<pb::Range> ranges;
  if (*with_outsiders) ranges = CountingOutsiders(layout);
  ranges.push_back(Counting(layout.Below("/"), EndOf(layout.Below("/"))));
  const std::size_t added = ranges.size();
  if (layout.prefix().empty()) ranges.push_back(Counting("/"));
  for (const std::string& root : skip) {
    if (*with_outsiders || root.starts_with('/')) AddCountingWithin(ranges, layout, root);
  }
  const auto counts = co_await ReadRanges(session, std::move(ranges));
  METASTORE_CO_CHECK(counts);
  auto total = co_await CountLoneCounters(session, skip);
  METASTORE_CO_CHECK(total);
  for (std::size_t i = 0; i < counts->size(); ++i) {
    *total += i < added ? (*counts)[i].count() : -(*counts)[i].count();
  }
  co_return total;
}

}  // namespace metastore::internal::etcd
