// Backups as JSON Lines. docs/backups.md is the guide, and docs/formats.md has the format.
//
// Both functions block, and call their callbacks on the caller's thread. They hold a few dozen
// megabytes of a dump in memory, and the rest in nameless files in $TMPDIR.
#pragma once

#include <metastore/options.h>
#include <metastore/record.h>

#include <absl/status/statusor.h>

#include <cstdint>
#include <functional>
#include <iosfwd>
#include <string>
#include <string_view>
#include <vector>

namespace metastore {

struct DumpOptions {
  DumpOptions() = default;

  std::string path = "/";
  // Told now and then how many records are done.
  std::function<void(std::uint64_t records)> on_progress;

  // Subtrees and keys to leave out, spelled as in MigrationOptions::exclude.
  std::vector<std::string> exclude;
  // Go on past a record that cannot be dumped whole. `on_fault` is told of each, with an error that
  // names it. Without that callback, the log is.
  bool keep_going = false;
  std::function<void(const absl::Status& fault)> on_fault;
  // Leave access lists out. That is faster, and needs no right to read them.
  bool drop_acls = false;
};

// Writes the persistent records at and below `path`, sorted by path, and gives their number. Each
// comes with its sequence counter, its access list and its placement. It follows a store that has
// moved, and writes nothing until it has read everything. Under writers it is no snapshot.
//   kNotFound:         there is nothing at `path`, unless that is "/".
//   kPermissionDenied: a record or its access list may not be read.
//   kUnsupported:      several shards hold a record of one name.
absl::StatusOr<std::uint64_t> Dump(std::string_view url, std::ostream& out,
                                   const DumpOptions& dump = DumpOptions(),
                                   const Options& options = Options());

struct RestoreOptions {
  RestoreOptions() = default;

  // Replace records that exist with another value or access list.
  bool overwrite = false;
  // The dump does not know of tokens from later migrations and restores of its data. If there were
  // any, give a token from the last of them.
  Token above_token = 0;
  std::function<void(std::uint64_t records, std::uint64_t total)> on_progress;

  // Restore a sequence counter even if the store must count through more than ten million numbers
  // to reach it, as ZooKeeper must.
  bool large_counters = false;
  // Told how many numbers have been counted through. False ends the restore with kCancelled.
  std::function<bool(std::uint64_t numbers, std::uint64_t total)> on_counting;

  // Also delete the persistent records that the dump lacks, below the path that was dumped. Those
  // that the dump left out on purpose, or could not read, stay. `on_pruned` is told of each.
  bool prune = false;
  std::function<void(std::string_view path)> on_pruned;
  // Subtrees and keys that are neither written nor pruned.
  std::vector<std::string> exclude;
  // Ignore the dump's access lists. New records then get that of the credentials, if any.
  bool drop_acls = false;
  // Ignore the dump's partition keys and index entries.
  bool drop_placement = false;
  // Asked every few thousand records. True ends the restore with kCancelled.
  std::function<bool()> should_stop;
};

// Writes a dump's records, and gives their number. The whole dump is checked, against the store
// too, before anything is written. A record has its access list from its first moment, widened
// until the end by the restorer's own login. Fencing tokens rise past those of the dumped store,
// unless other clients are writing to this one: then they go on from where those clients are, and
// the log says so. It accepts CRLF, a BOM and blank lines, and can be repeated after a failure.
//   kInvalidArgument: the dump is truncated, malformed or compressed, at the line that is named.
//   kBadVersion:      a record exists with another value or list, and `overwrite` is not set.
//   kUnsupported:     the store cannot take the records that are named, or cannot reach a counter.
absl::StatusOr<std::uint64_t> Restore(std::string_view url, std::istream& in,
                                      const RestoreOptions& restore = RestoreOptions(),
                                      const Options& options = Options());

}  // namespace metastore
