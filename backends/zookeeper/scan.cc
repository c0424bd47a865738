#include "backends/zookeeper/scan.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "core/path.h"

namespace metastore::internal::zk {
namespace {

constexpr std::size_t kPageEntries = 2000;
constexpr std::size_t kPageBytes = 2 << 20;
// A request lists no further parent once it has this many children to expect.
constexpr std::int64_t kNamesPerRequest = 50'000;
// So that the server has the next request while we work on a reply.
constexpr std::size_t kVisitsAtOnce = 3;

template <typename T>
void Append(std::vector<T>& to, std::vector<T>& from) {
  to.insert(to.end(), std::make_move_iterator(from.begin()), std::make_move_iterator(from.end()));
}

}  // namespace

Future<void> Scanner::Run(std::string root, PageHandler handler) {
  if (Enters(root)) unvisited_.push_back(chroot_.ToServer(root));
  Future<void> handling = Succeeded();
  absl::Status status;
  while (true) {
    Result<std::vector<Entry>> page = co_await NextPage();
    status = co_await handling;
    status.Update(page.status());
    if (!status.ok() || page->empty()) break;
    handling = handler(*std::move(page));
  }
  // They use this scanner.
  for (Visiting& visit : visits_) (void)co_await visit.findings;
  co_return status;
}

bool Scanner::Enters(std::string_view path) const {
  const auto covers = [path](const std::string& skipped) { return IsWithin(path, skipped); };
  return !chroot_.Hides(path) && std::ranges::none_of(options_.skip, covers);
}

void Scanner::StartVisits() {
  while (!unvisited_.empty() && visits_.size() < kVisitsAtOnce) {
    const auto first = unvisited_.end() -
                       static_cast<std::ptrdiff_t>(std::min(unvisited_.size(), reader_.window()));
    std::vector<std::string> paths(std::make_move_iterator(first),
                                   std::make_move_iterator(unvisited_.end()));
    unvisited_.erase(first, unvisited_.end());
    visits_.push_back({paths, Visit(paths)});
  }
}

// Empty at the end. Starting over would give records twice, so this waits out a broken connection.
Future<std::vector<Entry>> Scanner::NextPage() {
  Backoff backoff(kRequestRetry);
  std::vector<Entry> page;
  std::size_t bytes = 0;
  for (StartVisits(); !visits_.empty() && page.size() < kPageEntries && bytes < kPageBytes;
       StartVisits()) {
    Visiting visit = std::move(visits_.front());
    visits_.pop_front();
    Result<Findings> found = co_await visit.findings;
    if (ErrorOf(found) == Error::kUnavailable) {
      Append(unvisited_, visit.paths);
      (co_await Sleep(loop_, backoff.Next(loop_))).IgnoreError();
      continue;
    }
    METASTORE_CO_CHECK(found);
    caught_up_ = true;
    Append(unvisited_, found->below);
    for (const Entry& entry : found->entries)
      bytes += entry.path.size() + entry.record.value.size();
    Append(page, found->entries);
  }
  while (options_.acls && !page.empty()) {
    const absl::Status marked = co_await MarkRestricted(page);
    if (marked.ok()) break;
    if (ErrorOf(marked) != Error::kUnavailable) co_return marked;
    (co_await Sleep(loop_, backoff.Next(loop_))).IgnoreError();
  }
  co_return page;
}

Future<Scanner::Findings> Scanner::Visit(std::vector<std::string> paths) {
  Result<std::vector<Node>> nodes = co_await reader_.Read(Query::kData, paths, !caught_up_);
  METASTORE_CO_CHECK(nodes);
  Findings findings;
  std::vector<std::string> parents;
  std::int64_t names = 0;
  for (std::size_t i = 0; i < paths.size(); ++i) {
    Node& node = (*nodes)[i];
    if (node.code == Code::kNoNode) continue;
    Entry entry;
    entry.path = chroot_.FromServer(paths[i]);
    entry.unreadable = options_.census && node.code == Code::kNoAuth;
    if (node.code != Code::kOk && !entry.unreadable) co_return ToStatus(node.code, entry.path);
    entry.record.value = std::move(node.data);
    entry.record.stat = ToStat(node.stat, session_.id());
    entry.next_sequence = NextSequenceOf(node.stat);
    const bool notable = entry.next_sequence > 0 || entry.unreadable ||
                         (options_.census && !entry.record.value.empty());
    if (entry.path != "/" || notable) findings.entries.push_back(std::move(entry));

    if (node.stat.children > 0) parents.push_back(std::move(paths[i]));
    names += node.stat.children;
    if (names >= kNamesPerRequest) {
      const absl::Status listed = co_await ListChildren(std::move(parents), findings);
      METASTORE_CO_CHECK(listed);
      parents.clear();
      names = 0;
    }
  }
  const absl::Status status = co_await ListChildren(std::move(parents), findings);
  METASTORE_CO_CHECK(status);
  co_return findings;
}

Future<void> Scanner::ListChildren(std::vector<std::string> parents, Findings& findings) {
  const auto lists = co_await reader_.Read(Query::kChildren, parents, false);
  METASTORE_CO_CHECK(lists);
  for (std::size_t i = 0; i < parents.size(); ++i) {
    const Node& list = (*lists)[i];
    const std::string_view parent = chroot_.FromServer(parents[i]);
    if (options_.census && list.code == Code::kNoAuth) {
      // Its access list has changed since its value was read.
      auto entry = std::ranges::find(findings.entries, parent, &Entry::path);
      if (entry == findings.entries.end()) entry = findings.entries.emplace(entry);
      entry->path = parent;
      entry->unreadable = true;
    } else if (list.code != Code::kOk && list.code != Code::kNoNode) {
      co_return ToStatus(list.code, parent);
    }
    for (const std::string& name : list.children) {
      std::string child = JoinPath(parents[i], name);
      if (Enters(chroot_.FromServer(child))) findings.below.push_back(std::move(child));
    }
  }
  co_return absl::OkStatus();
}

Future<void> Scanner::MarkRestricted(std::vector<Entry>& entries) {
  std::vector<std::string> paths;
  paths.reserve(entries.size());
  for (const Entry& entry : entries) paths.push_back(chroot_.ToServer(entry.path));
  const auto restricted = co_await acls_.AreRestricted(std::move(paths));
  METASTORE_CO_CHECK(restricted);
  for (std::size_t i = 0; i < entries.size(); ++i) entries[i].restricted = (*restricted)[i];
  co_return absl::OkStatus();
}

}  // namespace metastore::internal::zk
