#include "backends/memory/table.h"

#include <algorithm>
#include <utility>

namespace metastore::internal {
namespace {

unsigned Rank(char byte) { return byte == '/' ? 0xFF : static_cast<unsigned char>(byte); }

}  // namespace

Key::Key(std::string_view text) : depth_(std::count(text.begin(), text.end(), '/')), text_(text) {
  if (text.ends_with("//")) --depth_;
  if (text.starts_with(kInternalPrefix)) depth_ += kInternalDepth;
}

bool operator<(const Key& left, const Key& right) {
  if (left.depth_ != right.depth_) return left.depth_ < right.depth_;
  const char* a = left.text_.data();
  const char* b = right.text_.data();
  const std::size_t common = std::min(left.text_.size(), right.text_.size());
  for (std::size_t i = 0; i < common; ++i) {
    if (a[i] != b[i]) return Rank(a[i]) < Rank(b[i]);
  }
  return left.text_.size() < right.text_.size();
}

RowPtr Table::Find(std::string_view key) const {
  const auto found = rows_.find(Key(key));
  return found == rows_.end() ? nullptr : found->second;
}

void Table::Put(std::string_view key, Row row, bool quiet) {
  RowPtr after = std::make_shared<const Row>(std::move(row));
  RowPtr before = Replace(key, after);
  changes_.push_back({std::string(key), std::move(before), std::move(after), quiet});
}

void Table::Erase(std::string_view key) {
  std::string owned(key);  // `key` may point into the entry that goes
  if (RowPtr before = Replace(owned, nullptr)) {
    changes_.push_back({std::move(owned), std::move(before), nullptr});
  }
}

std::vector<std::string> Table::EraseSession(std::int64_t session) {
  const auto found = keys_by_session_.find(session);
  if (found == keys_by_session_.end()) return {};
  std::vector<std::string> keys(found->second.begin(), found->second.end());
  for (const std::string& key : keys) Erase(key);
  return keys;
}

std::vector<std::int64_t> Table::Sessions() const {
  std::vector<std::int64_t> sessions;
  sessions.reserve(keys_by_session_.size());
  for (const auto& [session, keys] : keys_by_session_) sessions.push_back(session);
  return sessions;
}

void Table::RaiseNextVersion(std::int64_t least) { next_version_ = std::max(next_version_, least); }

std::vector<Change> Table::TakeChanges() { return std::exchange(changes_, {}); }

void Table::UndoChanges(std::size_t kept) {
  for (; changes_.size() > kept; changes_.pop_back()) {
    Replace(changes_.back().key, changes_.back().before);
  }
}

RowPtr Table::Replace(std::string_view key, const RowPtr& row) {
  const auto entry = rows_.try_emplace(Key(key)).first;
  RowPtr before = std::exchange(entry->second, row);
  if (!row) rows_.erase(entry);

  if (before && before->session) {
    const auto owned = keys_by_session_.find(*before->session);
    owned->second.erase(owned->second.find(key));
    if (owned->second.empty()) keys_by_session_.erase(owned);
  }
  if (row && row->session) keys_by_session_[*row->session].emplace(key);
  return before;
}

}  // namespace metastore::internal
