#include "migration/versions.h"

#include <fmt/core.h>
#include <xxhash.h>

#include "core/json.h"
#include "core/text.h"

namespace metastore::internal {
namespace {

constexpr int kTableFormat = 1;
constexpr std::size_t kEntryBytes = 32;
constexpr std::size_t kEntriesPerBucket = 1024;
constexpr std::int64_t kMostBuckets = 1 << 20;
constexpr std::size_t kPartsCached = 256;
constexpr std::size_t kBucketsPerRead = 200;

std::string IndexPath() { return fmt::format("{}/index", kVersionsPath); }

std::string BucketPath(std::size_t layer, std::size_t bucket) {
  return fmt::format("{}/{}-{}", kVersionsPath, layer, bucket);
}

Lineage LineageAt(std::string_view bytes, std::size_t offset) {
  const auto number = [&](std::size_t word) {
    return static_cast<std::int64_t>(WordAt(bytes, offset + 8 * word));
  };
  return {number(1), number(2), number(3)};
}

}  // namespace

void AppendWord(std::string& out, std::uint64_t word) {
  for (int shift = 0; shift < 64; shift += 8) out += static_cast<char>(word >> shift);
}

std::uint64_t WordAt(std::string_view bytes, std::size_t offset) {
  std::uint64_t word = 0;
  for (std::size_t i = 8; i-- > 0;)
    word = word << 8 | static_cast<unsigned char>(bytes[offset + i]);
  return word;
}

PathKey KeyOf(std::string_view path) { return XXH3_64bits(path.data(), path.size()); }

std::vector<Write> VersionTableWriter::AddLayer(LineageList lineages, std::string_view attempt) {
  const std::size_t count = lineages.size() / kEntriesPerBucket + 1;
  std::vector<Write> writes;
  for (std::size_t bucket = 0; bucket < count; ++bucket) {
    writes.push_back(Write::Put(BucketPath(bucket_counts_.size(), bucket), ""));
    writes.back().value.reserve(lineages.size() / count * kEntryBytes * 9 / 8);
  }
  for (const auto& [key, lineage] : lineages) {
    std::string& out = writes[key % count].value;
    AppendWord(out, key);
    AppendWord(out, lineage.source_version);
    AppendWord(out, lineage.source_revision);
    AppendWord(out, lineage.target_revision);
  }
  bucket_counts_.push_back(count);
  Json layers = Json::Array();
  for (const std::size_t buckets : bucket_counts_) layers.Append(buckets);
  Json index =
      Json::Object().Set("format", kTableFormat).Set("attempt", attempt).Set("layers", layers);
  writes.push_back(Write::Put(IndexPath(), index.Dump()));
  return writes;
}

// The table never changes once its migration has committed, so its parts can be kept.
Future<std::shared_ptr<const std::string>> VersionTable::Load(const std::string& path) {
  using Bytes = std::shared_ptr<const std::string>;
  if (parts_.size() > kPartsCached) parts_.clear();
  std::shared_ptr<Part>& part = parts_[path];
  if (part && part->bytes && part->bytes->ok()) return Future<Bytes>::Ready(*part->bytes);
  if (!part || part->bytes) {
    part = std::make_shared<Part>();
    retrying::Read(session_, path).OnReady([part](Result<std::optional<Record>> record) {
      part->bytes = record.status().ok() ? Result<Bytes>(std::make_shared<const std::string>(
                                               *record ? std::move((*record)->value) : ""))
                                         : record.status();
      part->waiting.Complete(*part->bytes);
    });
  }
  return part->waiting.Add();
}

// None if the index is missing, damaged or another attempt's. Then no old version matches.
Future<std::vector<std::size_t>> VersionTable::BucketCounts() {
  const auto text = co_await Load(IndexPath());
  METASTORE_CO_CHECK(text);
  const Json index = Json::Parse(**text).value_or(Json());
  std::vector<std::size_t> counts;
  if (index["format"].AsInteger() != kTableFormat ||
      index["attempt"].AsString() != marker_.attempt) {
    co_return counts;
  }
  for (const Json& layer : index["layers"].elements()) {
    const std::int64_t count = layer.AsInteger().value_or(0);
    if (count < 1 || count > kMostBuckets) co_return std::vector<std::size_t>();
    counts.push_back(count);
  }
  co_return counts;
}

Future<Lineage> VersionTable::Find(PathKey key) {
  const auto counts = co_await BucketCounts();
  METASTORE_CO_CHECK(counts);
  for (std::size_t layer = counts->size(); layer-- > 0;) {
    const auto bytes = co_await Load(BucketPath(layer, key % (*counts)[layer]));
    METASTORE_CO_CHECK(bytes);
    for (std::size_t offset = 0; offset + kEntryBytes <= (*bytes)->size(); offset += kEntryBytes) {
      if (WordAt(**bytes, offset) == key) co_return LineageAt(**bytes, offset);
    }
  }
  co_return Lineage();
}

Future<Version> VersionTable::Translate(std::string path, Version old) {
  const auto self = shared_from_this();
  const auto record = co_await retrying::Read(session_, path);
  METASTORE_CO_CHECK(record);
  if (!*record) co_return MakeError(Error::kNotFound, Quote(path) + " does not exist");
  const Stat& stat = (*record)->stat;
  bool unchanged = false;
  if (old.epoch() == marker_.source_epoch && !marker_.source.empty()) {
    const auto lineage = co_await Find(KeyOf(path));
    METASTORE_CO_CHECK(lineage);
    // Pulsar's coordinator leaves no table, but gives each copy the number of its original.
    unchanged = marker_.attempt.empty() ? stat.version.number() == old.number()
                                        : lineage->source_version == old.number() &&
                                              lineage->target_revision == stat.revision;
  }
  if (unchanged) co_return Version(stat.version.number(), marker_.epoch);
  co_return MakeError(Error::kBadVersion,
                      fmt::format("{} is no longer at version {}", Quote(path), old.ToString()));
}

Future<std::unordered_map<PathKey, Lineage>> VersionTable::LoadAll() {
  const auto self = shared_from_this();
  const auto counts = co_await BucketCounts();
  METASTORE_CO_CHECK(counts);
  if (counts->empty()) co_return MakeError(Error::kNotFound, "the target has no table of versions");
  std::unordered_map<PathKey, Lineage> all;
  for (std::size_t layer = 0; layer < counts->size(); ++layer) {
    for (std::size_t bucket = 0; bucket < (*counts)[layer];) {
      std::vector<std::string> paths;
      while (bucket < (*counts)[layer] && paths.size() < kBucketsPerRead) {
        paths.push_back(BucketPath(layer, bucket++));
      }
      const auto buckets = co_await retrying::ReadAll(session_, std::move(paths));
      METASTORE_CO_CHECK(buckets);
      for (const std::optional<Record>& record : *buckets) {
        const std::string_view bytes = record ? record->value : std::string_view();
        for (std::size_t offset = 0; offset + kEntryBytes <= bytes.size(); offset += kEntryBytes) {
          all[WordAt(bytes, offset)] = LineageAt(bytes, offset);
        }
      }
    }
  }
  std::erase_if(all, [](const auto& entry) { return entry.second.target_revision == 0; });
  co_return all;
}

}  // namespace metastore::internal
