// What the attempts to move back into a store may have written there. It is kept in that store, and
// each entry is saved before its write is sent. So even after a coordinator's death, a record that
// is not in the log is an outsider's.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_set>

#include "migration/coordinator/pages.h"

namespace metastore::internal {

// Belongs to the loop. One call at a time, and it must outlive the call.
class CopyLog {
 public:
  // `left_by` is the attempt that moved the data out of `store`.
  CopyLog(std::shared_ptr<Session> store, const std::string& left_by)
      : store_(std::move(store)), name_(left_by + "-copied") {}

  Future<void> Load();
  bool Has(std::string_view path, std::string_view value) const;

  // Notes the path with this value, and also that it and its parents may be empty.
  void Note(std::string_view path, std::string_view value = "");
  // Saves what has been noted since the last call.
  Future<void> Save(std::optional<Guard> guard);

 private:
  void Add(std::string_view path, std::string_view value);

  const std::shared_ptr<Session> store_;
  const std::string name_;
  std::unordered_set<std::uint64_t> entries_;
  Words unsaved_;
  // That of the pages, once known.
  std::optional<ListPtr> access_list_;
};

// The list that admits only the logins of `store`'s session. Null if it has none, or the store has
// no lists.
Future<ListPtr> ListOfOwnLogins(std::shared_ptr<Session> store);

}  // namespace metastore::internal
