// The pages of Store::List:
//
//   for (std::optional<ListCursor> at = ListCursor("/jobs"); at;) {
//     auto page = store.List(*at).Get();
//     if (!page.ok()) return page.status();
//     for (const Child& child : page->children) ...
//     at = page->next;
//   }
#pragma once

#include <metastore/executor.h>
#include <metastore/record.h>

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace metastore {

namespace internal {
struct ListedNames;
class PageReader;
}  // namespace internal

struct ListOptions {
  // A page ends at this many children, or before its names and values exceed `max_bytes`. Its first
  // child may exceed that alone. Neither may be 0.
  std::size_t limit = 1000;
  std::size_t max_bytes = std::size_t{4} << 20;
  // As in ReadOptions. The timeout is that of each read, and a page takes several.
  bool fresh = false;
  std::optional<Duration> timeout = std::nullopt;
};

// A place among the children of `path`. It never changes, so a page that failed can be asked for
// again.
//
// One that comes from a page shares the names that the first page read, so that no later page lists
// the parent again. To go on in another process, or to see newer children, make one from `after`.
class ListCursor {
 public:
  // Before the first child whose name sorts after `after`, which need not exist.
  explicit ListCursor(std::string path, std::string after = "")
      : path_(std::move(path)), after_(std::move(after)) {}

  const std::string& path() const { return path_; }
  const std::string& after() const { return after_; }

 private:
  friend class internal::PageReader;

  std::string path_;
  std::string after_;
  std::shared_ptr<const internal::ListedNames> names_;
};

struct Child {
  std::string name;
  // Absent for a parent that is only implied, where the backend keeps no record for such.
  std::optional<Record> record;
};

struct ListPage {
  ListPage() = default;

  // Sorted by name. Only the last page can be empty.
  std::vector<Child> children;
  // Absent on the last page.
  std::optional<ListCursor> next;
};

}  // namespace metastore
