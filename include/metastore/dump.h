// Backups as JSON Lines. docs/formats.md has the format. Both functions block, and stream.
#pragma once

#include <metastore/options.h>
#include <metastore/record.h>

#include <absl/status/statusor.h>

#include <cstdint>
#include <functional>
#include <iosfwd>
#include <string>
#include <string_view>

namespace metastore {

struct DumpOptions {
  DumpOptions() = default;

  std::string path = "/";
  // Told now and then how many records are done, on the caller's thread.
  std::function<void(std::uint64_t records)> on_progress;
};

// Writes the persistent records at and below `path`, and their sequence counters, and gives their
// number. It follows a store that has moved. Under writers it is no snapshot.
//   kNotFound: there is nothing at `path`, unless that is "/".
absl::StatusOr<std::uint64_t> Dump(std::string_view url, std::ostream& out,
                                   const DumpOptions& dump = DumpOptions(),
                                   const Options& options = Options());

struct RestoreOptions {
  RestoreOptions() = default;

  // Replace records that exist with another value. Others are never deleted.
  bool overwrite = false;
  // The dump does not know of tokens from later migrations and restores of its data. If there were
  // any, give a token from the last of them.
  Token above_token = 0;
  // `total` is 0 if the input cannot seek.
  std::function<void(std::uint64_t records, std::uint64_t total)> on_progress;

  // Restore a sequence counter even if the store must count through more than ten million numbers
  // to reach it, as ZooKeeper must.
  bool large_counters = false;
  // Told how many numbers have been counted through. False ends the restore with kCancelled.
  std::function<bool(std::uint64_t numbers, std::uint64_t total)> on_counting;
};

// Writes a dump's records, and gives their number. Fencing tokens rise past those of the dumped
// store, unless other clients are writing to this one: then they go on from where those clients
// are, and the log says so. It accepts CRLF, a BOM and blank lines, and can be repeated after a
// failure. Input that can seek is checked whole, against the store too, before anything is written.
//   kInvalidArgument: the dump is truncated or malformed, at the line that is named.
//   kBadVersion:      a record exists with another value, and `overwrite` is not set.
//   kUnsupported:     the store cannot reach a counter, or needs `large_counters` for it.
absl::StatusOr<std::uint64_t> Restore(std::string_view url, std::istream& in,
                                      const RestoreOptions& restore = RestoreOptions(),
                                      const Options& options = Options());

}  // namespace metastore
