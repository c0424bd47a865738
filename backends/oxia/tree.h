// Parents and sequences on flat keys, as Pulsar lays them out.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <unordered_set>
#include <vector>

#include "backends/oxia/keyspace.h"

namespace metastore::internal::oxia {

// Labels a record that was given its version by an import.
inline constexpr std::string_view kImportedLabel = "metastore-import";

// The label of a persistent record. It tells our empty records from Pulsar's sequence parents.
std::string_view PersistentLabel(std::string_view value);

// The key that marks `parent` as a sequence parent. It is no path, so no listing shows it. Its
// value is the parent's time of creation, so that a marker left behind means nothing.
std::string MarkerKey(std::string_view parent);

// As Backend::NextSequence.
//
// A parent's count of modifications is the last number drawn, but every record has such a count.
// Our sequence parents have a marker. Pulsar's are empty, since it draws by overwriting them.
std::int64_t NextSequenceOf(const Item& parent, const std::optional<Item>& marker);

using Paths = std::set<std::string, std::less<>>;
// Why each of some paths failed.
using Problems = std::map<std::string, absl::Status, std::less<>>;

// All that it writes is harmless to repeat, so it gives kUnavailable for an unknown outcome.
class Tree {
 public:
  explicit Tree(Keyspace& keys) : keys_(keys) {}

  // Makes each of `paths` exist, with its ancestors, as an empty record if need be. The future
  // itself never fails.
  //   kInvalidArgument: it or an ancestor is ephemeral.
  Future<Problems> Ensure(Paths paths);
  // Whether Ensure found `path` a while ago. It may be gone since.
  bool Remembers(std::string_view path) const { return path == "/" || known_.contains(path); }
  void Forget(const std::string& path) { known_.erase(path); }

  // Draws `count` rising numbers.
  Future<std::vector<std::int64_t>> Draw(std::string parent, std::size_t count);
  // As on Backend.
  Future<std::int64_t> NextSequence(std::string parent);
  Future<void> AdvanceSequence(std::string parent, std::int64_t next);

 private:
  struct TextHash : std::hash<std::string_view> {
    using is_transparent = void;
  };
  // A counter before and after a change.
  struct Span {
    std::int64_t before = 0;
    std::int64_t after = 0;
  };

  Future<void> Create(std::vector<std::string> paths, Problems* problems);
  void Remember(const std::string& path);
  Future<Span> Raise(std::string parent, std::int64_t by, std::int64_t at_least);
  Future<Item> MarkedParent(std::string parent);

  Keyspace& keys_;
  std::unordered_set<std::string, TextHash, std::equal_to<>> known_;
};

}  // namespace metastore::internal::oxia
