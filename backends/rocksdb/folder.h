// The folder behind `rocksdb:` and `metastore serve --data`. docs/formats.md has its layout.
#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <string>
#include <vector>

#include "backends/memory/journal.h"

namespace metastore::internal {

struct Folder {
  // Holds the folder, against this process too, until it is destroyed.
  std::unique_ptr<Journal> journal;
  // All that is stored: one commit for each namespace and shard, kAnyShard's among them.
  std::vector<Commit> contents;
};

// Creates the folder if it is missing or empty. Without `sync`, commits outlive the process but
// not the machine. It blocks.
//   kInvalidArgument: the folder is in use, is not ours, or cannot be made.
//   kUnsupported:     a later release wrote it.
//   kCorrupt:         it is damaged.
//   kOverloaded:      the disk is full, or the process is out of threads or descriptors.
absl::StatusOr<Folder> OpenFolder(const std::string& path, bool sync);

// kUnsupported in a child of fork() whose parent has called this. Call it before OpenFolder.
absl::Status CheckRocksDbUsable();

// Whether there is nothing at `path` but perhaps an empty folder.
bool IsVacant(const std::string& path);

// `path` from the root, without "." and "..", nor a trailing slash.
std::string AbsolutePath(const std::string& path);
// Likewise, with symbolic links followed.
std::string RealPath(const std::string& path);

}  // namespace metastore::internal
