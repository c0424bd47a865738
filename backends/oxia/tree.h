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

#include "backends/oxia/locator.h"

namespace metastore::internal::oxia {

// No number is drawn from here on, which leaves other clients room before the count wraps around.
inline constexpr std::int64_t kEndOfSequence = std::int64_t{1} << 62;

// The key that marks `parent` as a sequence parent. It is no path, so no listing shows it. Its
// value is the parent's time of creation, so that a marker left behind means nothing.
std::string MarkerKey(std::string_view parent);
// The put of that key.
Mutation MarkerOf(std::string_view parent, const Meta& meta);

// For a write that is harmless to repeat: kUnavailable in place of an unknown outcome.
absl::Status Repeatable(const absl::Status& status);

// As Backend::NextSequence.
//
// A parent's count of modifications is the last number drawn, but every record has such a count.
// Our sequence parents have a marker. Pulsar's are empty, since it draws by overwriting them.
std::int64_t NextSequenceOf(const Item& parent, const std::optional<Item>& marker);

using Paths = std::set<std::string, std::less<>>;
// Why each of some paths failed.
using Problems = std::map<std::string, absl::Status, std::less<>>;

// All that it writes is harmless to repeat, so it gives kUnavailable for an unknown outcome.
// Where a method takes a `fence`, it creates and draws under that.
class Tree {
 public:
  explicit Tree(Locator& locator) : locator_(locator), keys_(locator.keys()) {}

  // Makes each of `paths` exist, with its ancestors, as an empty record if need be. The future
  // itself never fails.
  //   kInvalidArgument: it or an ancestor is ephemeral.
  Future<Problems> Ensure(Paths paths, FencePtr fence = nullptr);
  // Whether Ensure found `path` a while ago. It may be gone since.
  bool Remembers(std::string_view path) const { return path == "/" || known_.contains(path); }
  void Forget(const std::string& path) { known_.erase(path); }

  // Draws `count` rising numbers.
  Future<std::vector<std::int64_t>> Draw(std::string parent, std::size_t count, FencePtr fence);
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

  Future<void> Create(std::vector<std::string> paths, FencePtr fence, Problems* problems);
  Future<void> YieldToPlaced(std::vector<std::string> paths);
  void Remember(const std::string& path);
  Future<Span> Raise(std::string parent, std::int64_t by, std::int64_t at_least, FencePtr fence);
  Future<Mutation> Rewrite(Item parent, bool keep_version);
  Future<Item> MarkedParent(std::string parent, FencePtr fence);

  Locator& locator_;
  Keyspace& keys_;
  std::unordered_set<std::string, TextHash, std::equal_to<>> known_;
};

}  // namespace metastore::internal::oxia
