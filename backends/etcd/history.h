// What a session has seen of its cluster's history, by which it notices a restore or a wipe. The
// lease cannot tell, since a snapshot holds the leases too.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "backends/etcd/errors.h"

namespace metastore::internal::etcd {

// Stat::revision is below this.
inline constexpr std::int64_t kEndOfRevisions = std::int64_t{1} << 52;

// Its checks return how the store differs from what was seen, if it does.
class History {
 public:
  // A restored store that others have written to may be past our revision again. It still lacks
  // the last put that we saw.
  struct Put {
    pb::Txn Query() const;
    std::optional<std::string> Check(const pb::TxnReply& answer) const;

    std::string key;
    // 0 if none has been seen.
    std::int64_t revision = 0;
  };

  // The highest that a reply or an event has shown.
  std::int64_t revision() const { return revision_; }
  const Put& last_put() const { return last_put_; }
  std::string ClusterName() const;

  // Takes the header of a linearizable reply. `known` was revision() when the request was sent.
  std::optional<std::string> Follow(const pb::Header& header, std::int64_t known);
  void NoteRevision(std::int64_t revision);
  void NotePut(std::string_view key, std::int64_t revision);

  // kOverloaded if a put might get a revision past the end.
  absl::Status CheckRevisionsLeft() const;

 private:
  std::uint64_t cluster_ = 0;
  std::int64_t revision_ = 0;
  Put last_put_;
};

}  // namespace metastore::internal::etcd
