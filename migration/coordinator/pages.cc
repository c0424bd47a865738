#include "migration/coordinator/pages.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/path.h"
#include "migration/versions.h"

namespace metastore::internal {
namespace {

constexpr std::uint64_t kPageFormat = 1;
constexpr std::size_t kWordBytes = 8;
constexpr std::size_t kWordsPerPage = 4000;
constexpr std::size_t kPagesAtOnce = 100;

}  // namespace

std::string SerializePage(std::span<const std::uint64_t> words) {
  std::string bytes;
  AppendWord(bytes, kPageFormat);
  for (const std::uint64_t word : words) AppendWord(bytes, word);
  return bytes;
}

std::optional<Words> ParsePage(std::string_view bytes) {
  if (bytes.empty() || bytes.size() % kWordBytes != 0 || WordAt(bytes, 0) != kPageFormat) {
    return std::nullopt;
  }
  Words words;
  for (std::size_t offset = kWordBytes; offset < bytes.size(); offset += kWordBytes) {
    words.push_back(WordAt(bytes, offset));
  }
  return words;
}

Future<void> SavePages(std::shared_ptr<Session> store, std::string name, Words words,
                       std::optional<Guard> guard, ListPtr access_list) {
  for (std::size_t next = 0; next < words.size(); next += kWordsPerPage) {
    const std::size_t count = std::min(words.size() - next, kWordsPerPage);
    const std::string bytes = SerializePage(std::span(words).subspan(next, count));
    // It is named after its contents, so no two coordinators can disagree about a page.
    Write write = Write::Put(fmt::format("{}/{}-{:016x}", kWayBackPath, name, KeyOf(bytes)), bytes);
    write.guard = guard;
    write.access_list = access_list;
    const auto written = co_await Swap(store, std::nullopt, write);
    if (!written.ok()) co_return Annotate(written.status(), "cannot write " + write.path);
  }
  co_return absl::OkStatus();
}

Future<Words> LoadPages(std::shared_ptr<Session> store, std::string name) {
  const std::string parent = kWayBackPath;
  auto pages = co_await retrying::List(store, parent);
  METASTORE_CO_CHECK(pages);
  std::erase_if(*pages, [&name](const std::string& page) { return !page.starts_with(name + '-'); });
  Words words;
  while (!pages->empty()) {
    std::vector<std::string> paths;
    for (; !pages->empty() && paths.size() < kPagesAtOnce; pages->pop_back()) {
      paths.push_back(JoinPath(parent, pages->back()));
    }
    const auto records = co_await retrying::ReadAll(store, paths);
    METASTORE_CO_CHECK(records);
    for (std::size_t i = 0; i < paths.size(); ++i) {
      if (!(*records)[i]) continue;
      const std::optional<Words> page = ParsePage((*records)[i]->value);
      if (!page) {
        co_return MakeError(Error::kCorrupt, paths[i] + " is damaged, or of a later release");
      }
      words.insert(words.end(), page->begin(), page->end());
    }
  }
  co_return words;
}

Future<void> DeletePages(std::shared_ptr<Session> store,
                         std::function<bool(const std::string&)> doomed,
                         std::optional<Guard> guard) {
  const std::string parent = kWayBackPath;
  const auto pages = co_await retrying::List(store, parent);
  METASTORE_CO_CHECK(pages);
  std::vector<Write> writes;
  for (const std::string& page : *pages) {
    if (doomed(page)) writes.emplace_back(Write::Delete(JoinPath(parent, page))).guard = guard;
  }
  const auto outcomes = co_await retrying::CommitAll(store, writes);
  co_return outcomes.status();
}

}  // namespace metastore::internal
