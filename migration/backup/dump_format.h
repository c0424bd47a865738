// The lines of a dump. docs/formats.md describes them.
#pragma once

#include <metastore/backend.h>

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace metastore::internal::backup {

inline constexpr std::string_view kDumpFormatName = "metastore-dump";
inline constexpr int kDumpVersion = 2;

// In the order in which ZooKeeper's own tools write them.
inline constexpr std::pair<char, std::int32_t> kRightLetters[] = {{'c', AccessEntry::kCreate},
                                                                  {'d', AccessEntry::kDelete},
                                                                  {'r', AccessEntry::kRead},
                                                                  {'w', AccessEntry::kWrite},
                                                                  {'a', AccessEntry::kAdmin}};

struct DumpHeader {
  DumpHeader() = default;

  int version = kDumpVersion;
  std::uint32_t epoch = 0;
  // The path that was dumped; empty if the header does not say.
  std::string root;
  // Some record has an access list. Those without one are then known to be open to all.
  bool acls = false;
  // That of "/.metastore", with `acls`. Null if it is open or unknown.
  std::shared_ptr<const AccessList> own_acl;
  // As Backend::ShardStarts. Empty unless the store places records.
  std::vector<std::uint32_t> shards;
};

struct DumpedRecord {
  DumpedRecord() = default;

  // Any key that a store can hold, and so not always a valid path.
  std::string path;
  std::string value;
  bool null_value = false;
  std::int64_t next_sequence = 0;
  // Null if it is open to all, or hidden.
  std::shared_ptr<const AccessList> acl;
  // It has a list that the dumping client could not read.
  bool acl_hidden = false;
  // These two are as in Entry.
  std::shared_ptr<const Placement> placement;
  bool guessed_key = false;
};

// A subtree that the dump says nothing about.
struct Omission {
  // As Exclusions spells it.
  std::string name;
  // Otherwise it was excluded.
  bool unreadable = false;
};

// "scheme:id:rights".
std::string FormatEntry(const AccessEntry& entry);

// Each ends with a line feed. The trailer counts the records other than "/".
std::string HeaderLine(const DumpHeader& header);
std::string OmissionLine(const Omission& omission);
std::string RecordLine(const DumpedRecord& record);
std::string TrailerLine(std::uint64_t records);

}  // namespace metastore::internal::backup
