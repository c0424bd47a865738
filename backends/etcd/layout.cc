#include "backends/etcd/layout.h"

#include <algorithm>

namespace metastore::internal::etcd {
namespace {

// etcd counts this many keys in a few milliseconds.
constexpr std::int64_t kCrowdedKeys = 32'768;

bool IsAllSlashes(std::string_view path) {
  return path.find_first_not_of('/') == std::string_view::npos;
}

}  // namespace

std::string Layout::RecordKey(std::string_view path) const {
  return Key(!prefix_.empty() && IsAllSlashes(path) ? path.substr(1) : path);
}

std::string Layout::PathOf(std::string_view key) const {
  std::string path(key.substr(prefix_.size()));
  if (!prefix_.empty() && IsAllSlashes(path)) path += '/';
  return path;
}

std::string Layout::OwnerKey(std::int64_t lease) const {
  return Key(kOwnRoot) + "/leases-v1/" + std::to_string(lease);
}

std::string Layout::Below(std::string_view path) const {
  return path == "/" ? Key(path) : Key(path) + '/';
}

std::string Layout::CounterKey(std::string_view parent) const {
  return Key(kOwnRoot) + "/sequences-v1" + std::string(parent);
}

std::string EndOf(std::string prefix) {
  while (prefix.ends_with('\xff')) prefix.pop_back();
  if (prefix.empty()) return std::string(kZeroByte);
  prefix.back() = static_cast<char>(static_cast<unsigned char>(prefix.back()) + 1);
  return prefix;
}

Stat StatOf(std::int64_t mod_revision, std::int64_t lease, std::int64_t own) {
  Stat stat;
  // etcd's own version restarts when a key is created again. This never repeats.
  stat.version = Version(mod_revision);
  stat.revision = mod_revision;
  stat.session = static_cast<SessionId>(lease);
  stat.ephemeral = lease != 0;
  stat.in_this_session = stat.ephemeral && lease == own;
  stat.created_by_self = stat.in_this_session;
  return stat;
}

void KeyWalk::ResumeAt(std::string next, std::int64_t count) {
  if (count > kCrowdedKeys) {
    // One page moved the byte at `stride`, so a window that fixes it would be under a page.
    const auto stride =
        static_cast<std::size_t>(std::ranges::mismatch(from_, next).in1 - from_.begin());
    shared_ = std::max(shared_ + 2, stride) - 1;
  }
  from_ = std::move(next);
  shared_ = std::min(shared_, from_.size());
}

void KeyWalk::FinishRange() {
  from_ = end();
  done_ = from_ == kZeroByte || !from_.starts_with(prefix_);
  shared_ = from_.size() - 1;
}

std::string_view ChildName(std::string_view below, std::string_view key) {
  key.remove_prefix(below.size());
  return key.substr(0, key.find('/'));
}

std::string NextKeyToList(std::string_view below, std::string_view key) {
  const std::size_t slash = key.find('/', below.size());
  if (slash == std::string_view::npos) return std::string(key) + '\0';
  return EndOf(std::string(key.substr(0, slash + 1)));
}

}  // namespace metastore::internal::etcd
