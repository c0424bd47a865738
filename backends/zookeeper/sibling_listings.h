#pragma once

#include <metastore/backend.h>

#include <optional>
#include <span>
#include <vector>

#include "backends/zookeeper/channel.h"
#include "backends/zookeeper/reader.h"

namespace metastore::internal::zk {

// Makes the listings that one batch of puts asks for with Write::siblings.
//
// A put that is alone has its listing sent right behind it. The server serves a session's requests
// in order, so the listing sees the put, and costs no round trip of its own. But events come on the
// side connection, so that listing can overtake them. If it must not, or if the batch is larger,
// the listings follow the reply on the side connection, many in each request.
class SiblingListings {
 public:
  // Both must outlive it.
  SiblingListings(std::span<const Write* const> writes, const Chroot& chroot)
      : writes_(writes), chroot_(chroot) {}

  // Call this just after each multi of the batch has been sent on `channel`.
  void OnSent(Channel& channel);
  // Gives a listing to each put that asked for one and has succeeded.
  void Deliver(const std::vector<Result<Written>>& results, Reader& reader);

 private:
  const std::span<const Write* const> writes_;
  const Chroot& chroot_;
  // The listing behind the latest multi. If the put succeeds, that is the multi that applied it.
  std::optional<Future<std::vector<Node>>> behind_;
};

}  // namespace metastore::internal::zk
