// What each record's version was in the source, kept in the target. With it a version from before
// a migration matches exactly when its record is unchanged, on any pair of backends.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "core/retrying.h"
#include "migration/control.h"

namespace metastore::internal {

inline constexpr const char* kVersionsPath = "/.metastore/versions";

// One record, as it stood at the commit.
struct Lineage {
  std::int64_t source_version = 0;
  // 0 for an ephemeral record, whose end in the source is no change to report.
  std::int64_t source_revision = 0;
  // 0 for a record that is gone.
  std::int64_t target_revision = 0;

  friend bool operator==(const Lineage&, const Lineage&) = default;
};

// Records are known by a hash of their path, which keeps a million of them to 32 MB.
using PathKey = std::uint64_t;
PathKey KeyOf(std::string_view path);

// Binary records consist of little-endian words.
void AppendWord(std::string& out, std::uint64_t word);
std::uint64_t WordAt(std::string_view bytes, std::size_t offset);

using LineageList = std::vector<std::pair<PathKey, Lineage>>;

// The table has layers, and a later one overrides an earlier: the bulk is written while writers
// run, and only what changed since is written during the pause.
class VersionTableWriter {
 public:
  // The puts that store `lineages` as the next layer, and the index that counts it in.
  std::vector<Write> AddLayer(LineageList lineages, std::string_view attempt);

 private:
  std::vector<std::size_t> bucket_counts_;
};

// Belongs to the loop.
class VersionTable : public std::enable_shared_from_this<VersionTable> {
 public:
  VersionTable(std::shared_ptr<Session> session, Marker marker)
      : session_(std::move(session)), marker_(std::move(marker)) {}

  // As Route::translate.
  Future<Version> Translate(std::string path, Version old);

  // Every record that existed at the commit. kNotFound if the migration left no table.
  Future<std::unordered_map<PathKey, Lineage>> LoadAll();

 private:
  struct Part {
    std::optional<Result<std::shared_ptr<const std::string>>> bytes;
    WaitList<std::shared_ptr<const std::string>> waiting;
  };

  Future<std::shared_ptr<const std::string>> Load(const std::string& path);
  Future<std::vector<std::size_t>> BucketCounts();
  Future<Lineage> Find(PathKey key);

  const std::shared_ptr<Session> session_;
  const Marker marker_;
  std::map<std::string, std::shared_ptr<Part>> parts_;
};

}  // namespace metastore::internal
