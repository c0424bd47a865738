// Where records live among etcd's keys. As in Apache Pulsar, a key is its path, and an implied
// parent has no key.
#pragma once

#include <metastore/record.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

namespace metastore::internal::etcd {

// The backend's own keys, which are not records. Their names carry their format's version.
inline constexpr std::string_view kOwnRoot = "/.metastore/etcd";
// Written to find out how far a watch has come.
inline constexpr std::string_view kFlushPath = "/.metastore/etcd/flush";
// A migration's flag. Whoever starts one writes it first.
inline constexpr std::string_view kMigrationFlagPath = "/.metastore/migration";

// Numbers have ten digits. A longer one would sort before those that came earlier.
inline constexpr std::int64_t kEndOfSequence = 10'000'000'000;

class Layout {
 public:
  // `prefix` is empty, or a path.
  explicit Layout(std::string prefix) : prefix_(std::move(prefix)) {}

  std::string Key(std::string_view path) const { return prefix_ + std::string(path); }
  // The key that a record's name stands for. It differs from Key only with a prefix, and for a name
  // that is all slashes: "/" is the prefix itself, so "//" is the prefix and one slash, and so on.
  std::string RecordKey(std::string_view path) const;
  // What every key below `path` starts with.
  std::string Below(std::string_view path) const;
  // Holds the number that the next sequential put below `parent` draws, in decimal.
  // Counters sort as their parents do.
  std::string CounterKey(std::string_view parent) const;
  // Holds the id of the session that an extra lease belongs to, in decimal.
  std::string OwnerKey(std::int64_t lease) const;

  // The inverse of RecordKey, for a key that starts with the prefix.
  std::string PathOf(std::string_view key) const;
  const std::string& prefix() const { return prefix_; }

 private:
  std::string prefix_;
};

// As the end of a range, this is past every key. As a key, it is the lowest.
inline constexpr std::string_view kZeroByte("\0", 1);

// The lowest key above all that start with `prefix`, or kZeroByte if there is none.
std::string EndOf(std::string prefix);

// The stat of a key, as the session with the lease `own` sees it.
Stat StatOf(std::int64_t mod_revision, std::int64_t lease, std::int64_t own);

// Cuts the keys that start with one prefix into ranges to ask for, in order.
//
// etcd counts every key of a range, whatever the request's limit, so asking for "all the rest"
// page after page takes quadratic time. A walk therefore asks for a window: the keys that share
// some first bytes with its position. It narrows a crowded window and widens a finished one.
class KeyWalk {
 public:
  explicit KeyWalk(const std::string& prefix)
      : prefix_(prefix), from_(prefix.empty() ? kZeroByte : prefix), shared_(prefix.size()) {}

  bool done() const { return done_; }
  const std::string& from() const { return from_; }
  std::string end() const { return EndOf(from_.substr(0, shared_)); }

  // The range held `count` keys, more than one reply carried. The walk goes on at `next`.
  void ResumeAt(std::string next, std::int64_t count);
  // The reply carried the rest of the range.
  void FinishRange();

 private:
  std::string prefix_;
  std::string from_;
  std::size_t shared_;
  bool done_ = false;
};

// The name of the child that `key` is or lies below. `below` is its parent's Layout::Below.
std::string_view ChildName(std::string_view below, std::string_view key);
// Where a listing goes on after `key`: past the rest of a child's subtree, once it is inside one.
// It cannot skip from the child's own key, since "a-b" sorts between "a" and "a/".
std::string NextKeyToList(std::string_view below, std::string_view key);

}  // namespace metastore::internal::etcd
