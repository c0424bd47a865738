// The records that a seal keeps in the store. docs/formats.md has their layout.
#pragma once

#include <metastore/backend.h>

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace metastore::internal::seal {

// Holds the Key. Its children are the pages of SavedLists, so it cannot be deleted while a list is
// still owed.
inline constexpr const char* kKeyPath = "/.metastore/seal";
inline constexpr const char* kSealClaimPath = "/.metastore/sealing";
// A page's number follows.
inline constexpr std::string_view kPagePrefix = "lists-";
// A page ends once it is this large. No record's path and list may be larger by themselves.
inline constexpr std::size_t kPageBytes = 200'000;

// A login that was made up for one seal. It alone may administer the sealed records.
struct Key {
  Key() = default;
  // kCorrupt for a record that this release cannot read.
  static absl::StatusOr<Key> Parse(std::string_view text);
  std::string Serialize() const;

  // "NAME:SECRET".
  std::string login;
  // How the store names that login in a list. Its permissions are 0.
  AccessEntry holder;
};

// One page of the lists that records had before the seal.
class SavedLists {
 public:
  struct Group {
    AccessList list;
    std::vector<std::string> paths;
  };

  SavedLists() = default;
  // kCorrupt for a record that this release cannot read.
  static absl::StatusOr<SavedLists> Parse(std::string_view text);
  std::string Serialize() const;

  // Whether Add would keep the path and the list exactly, and within the limit.
  static bool CanHold(const std::string& path, const AccessList& list);
  void Add(const std::string& path, const AccessList& list);
  bool full() const { return bytes_ >= kPageBytes; }
  const std::vector<Group>& groups() const { return groups_; }

 private:
  std::vector<Group> groups_;
  // About the size of what Add has taken, as text.
  std::size_t bytes_ = 0;
};

}  // namespace metastore::internal::seal
