#include "backends/etcd/other_counters.h"

#include <algorithm>
#include <string_view>

#include "backends/etcd/reads.h"
#include "core/async.h"
#include "core/path.h"

namespace metastore::internal::etcd {
namespace {

// The parent's key without a trailing slash, so that the top of the tree is empty.
std::string WholeName(const Layout& layout, std::string_view path) {
  return path == "/" ? layout.prefix() : layout.Key(path);
}

// The prefixes whose clients reach `name`, including `name` itself.
std::vector<std::string> RootsAlong(const std::string& name) {
  std::vector<std::string> roots;
  for (std::size_t i = 0; i <= name.size(); ++i) {
    if (i == name.size() || name[i] == '/') roots.push_back(name.substr(0, i));
  }
  return roots;
}

std::string CounterKeyAt(const std::string& root, const std::string& name) {
  return Layout(root).CounterKey(name == root ? "/" : name.substr(root.size()));
}

}  // namespace

Future<std::int64_t> NextSequenceOfAnyRoot(SessionContext session, std::string parent) {
  const Layout& layout = session.connection->layout();
  const std::string name = WholeName(layout, parent);
  std::vector<std::string> keys;
  for (const std::string& root : RootsAlong(name)) {
    if (root != layout.prefix()) keys.push_back(CounterKeyAt(root, name));
  }
  auto reading_own = ReadSequence(session, parent);
  const auto others = co_await GetKeys(session, keys);
  const auto own = co_await reading_own;
  METASTORE_CO_CHECK(own);
  METASTORE_CO_CHECK(others);

  std::int64_t next = own->next;
  for (std::size_t i = 0; i < keys.size(); ++i) {
    const auto& found = (*others)[i];
    if (ErrorOf(found) == Error::kPermissionDenied) continue;
    METASTORE_CO_CHECK(found);
    if (!*found) continue;
    const auto counted = ParseCounter(keys[i], (*found)->value);
    METASTORE_CO_CHECK(counted);
    next = std::max(next, *counted);
  }
  co_return next;
}

Future<void> OtherCounters::ReadOuter() {
  const std::vector<std::string> roots = RootsAlong(WholeName(session_.connection->layout(), top_));
  for (const std::string& root : roots) {
    const absl::Status read = co_await ReadRoot(root);
    METASTORE_CO_CHECK(read);
  }
  co_return absl::OkStatus();
}

// Most parents sort after the counters of their root, but the root itself and names such as "-" do
// not. If such a parent is on this page and its counter on a later one, the page's last key lies
// between them, and so starts with the root. Those roots are read ahead.
Future<void> OtherCounters::ReadInner(const pb::RangeReply& page) {
  absl::Status status = Take(page);
  if (page.pairs().empty()) co_return status;
  const std::string& last = page.pairs().rbegin()->key();
  const std::size_t top = WholeName(session_.connection->layout(), top_).size();
  for (std::size_t i = top + 1; i <= last.size() && status.ok(); ++i) {
    const std::string root = last.substr(0, i);
    if (last < EndOf(Layout(root).CounterKey("/"))) status = co_await ReadRoot(root);
  }
  co_return status;
}

void OtherCounters::Apply(std::span<Entry> entries) {
  for (Entry& entry : entries) {
    const auto counter = counters_.find(entry.path);
    if (counter == counters_.end()) continue;
    entry.next_sequence = std::max(entry.next_sequence, counter->second.next);
    counter->second.applied = true;
  }
}

Future<std::vector<Entry>> OtherCounters::TakeLone() {
  std::vector<Entry> entries;
  std::vector<pb::Range> keys;
  for (const auto& [path, counter] : counters_) {
    if (counter.applied) continue;
    Entry& entry = entries.emplace_back();
    entry.path = path;
    entry.record.stat = StatOf(counter.revision, 0, session_.lease);
    entry.next_sequence = counter.next;
    keys.push_back(RangeOf(session_.connection->layout().Key(path)));
    keys.back().set_count_only(true);
  }
  // A parent with a key is newer than its page, and must not be given as empty.
  const auto counts = co_await ReadRanges(session_, std::move(keys));
  METASTORE_CO_CHECK(counts);
  std::vector<Entry> lone;
  for (std::size_t i = 0; i < entries.size(); ++i) {
    if ((*counts)[i].count() == 0) lone.push_back(std::move(entries[i]));
  }
  co_return std::move(lone);
}

Future<void> OtherCounters::ReadRoot(std::string root) {
  const Layout& layout = session_.connection->layout();
  if (root == layout.prefix() || roots_read_.contains(root)) co_return absl::OkStatus();
  // Of an outer root, only those whose parents start with the top.
  const std::string top = WholeName(layout, top_);
  const std::string start =
      root.size() < top.size() ? CounterKeyAt(root, top) : CounterKeyAt(root, root);
  std::vector<pb::Range> range(1, RangeOf(start, EndOf(start)));
  const auto counters = co_await ReadRanges(session_, std::move(range));
  if (ErrorOf(counters) == Error::kPermissionDenied) co_return absl::OkStatus();
  METASTORE_CO_CHECK(counters);
  roots_read_.insert(root);
  co_return Take(counters->front());
}

absl::Status OtherCounters::Take(const pb::RangeReply& range) {
  const Layout& layout = session_.connection->layout();
  const std::string top = WholeName(layout, top_);
  const std::string mark = Layout("").CounterKey("/");
  for (const pb::Pair& pair : range.pairs()) {
    const std::size_t at = pair.key().find(mark);
    if (at == std::string::npos || pair.key().substr(0, at) == layout.prefix()) continue;
    const std::string below_root = pair.key().substr(at + mark.size());
    const std::string name =
        pair.key().substr(0, at) + (below_root.empty() ? "" : "/") + below_root;
    if (!IsWithin(name, top)) continue;
    const auto next = CounterValue(pair);
    if (!next.ok()) return next.status();
    Counter& counter = counters_[name == layout.prefix() ? "/" : layout.PathOf(name)];
    counter.next = std::max(counter.next, *next);
    counter.revision = std::max(counter.revision, pair.mod_revision());
  }
  return absl::OkStatus();
}

}  // namespace metastore::internal::etcd
