#include "backends/etcd/history.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/text.h"

namespace metastore::internal::etcd {
namespace {

// Far more than other clients can use up between two of our replies.
constexpr std::int64_t kSpareRevisions = 1 << 24;

}  // namespace

pb::Txn History::Put::Query() const {
  pb::Txn txn;
  pb::Range& range = *txn.add_then()->mutable_range();
  range.set_key(key);
  range.set_revision(revision);
  range.set_keys_only(true);
  return txn;
}

std::optional<std::string> History::Put::Check(const pb::TxnReply& answer) const {
  if (answer.replies().empty()) return std::nullopt;
  const auto& pairs = answer.replies(0).range().pairs();
  if (!pairs.empty() && pairs[0].mod_revision() == revision) return std::nullopt;
  return fmt::format("etcd was restored or wiped: it has lost the put to {} at revision {}",
                     Quote(key), revision);
}

std::string History::ClusterName() const { return fmt::format("{:x}", cluster_); }

std::optional<std::string> History::Follow(const pb::Header& header, std::int64_t known) {
  if (cluster_ == 0) cluster_ = header.cluster();
  if (header.cluster() != cluster_) {
    return fmt::format("another etcd cluster answers at this URL: its id is {:x}, and was {:x}",
                       header.cluster(), cluster_);
  }
  if (header.revision() < known) {
    return fmt::format("etcd was restored or wiped: its revision fell from {} to {}", known,
                       header.revision());
  }
  NoteRevision(header.revision());
  return std::nullopt;
}

void History::NoteRevision(std::int64_t revision) { revision_ = std::max(revision_, revision); }

void History::NotePut(std::string_view key, std::int64_t revision) {
  NoteRevision(revision);
  if (revision <= last_put_.revision) return;
  last_put_.key = key;
  last_put_.revision = revision;
}

absl::Status History::CheckRevisionsLeft() const {
  if (revision_ < kEndOfRevisions - kSpareRevisions) return absl::OkStatus();
  return MakeError(Error::kOverloaded,
                   fmt::format("etcd is at revision {}, and fencing tokens have room for those "
                               "below 2^52; restore its snapshot with a smaller --bump-revision, "
                               "or dump the store into a new cluster",
                               revision_));
}

}  // namespace metastore::internal::etcd
