// The leases of one session.
//
// For each put with a lease, a current etcd checks the user's role on every key that the lease has
// already, while all other writes wait. So a session with a role spreads its ephemeral records over
// extra leases, a few hundred on each. They are renewed and revoked with the session's own, and
// Layout::OwnerKey tells readers whose they are.
#pragma once

#include <metastore/backend.h>

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "backends/etcd/connection.h"

namespace metastore::internal::etcd {

// Extra leases have a mark in their ids, which spares readers the look-up for nearly all others.
bool MayBeExtraLease(SessionId lease);

// Belongs to the loop.
class Leases : public std::enable_shared_from_this<Leases> {
 public:
  explicit Leases(std::shared_ptr<Connection> connection) : connection_(std::move(connection)) {}

  // Takes the session's own lease. Both give the time to live that etcd has granted.
  Future<Duration> Open(Duration timeout);
  Future<Duration> Renew();

  std::int64_t own() const { return own_; }
  bool Holds(std::int64_t lease) const { return leases_.contains(lease); }
  // For Connection::Close.
  std::vector<std::string> Refs() const;

  // A lease for each of `count` puts. Pass them to Finish once those are answered.
  Future<std::vector<std::int64_t>> Reserve(std::size_t count);
  void Finish(std::span<const std::int64_t> reserved);

 private:
  struct Load {
    // It lasts as long as the session does, so records may go on it.
    bool usable = false;
    // No fewer than it has: records that were deleted or put again count until a Recount.
    std::size_t keys = 0;
    std::size_t puts_in_flight = 0;
  };

  Future<pb::LeaseReply> CallLease(std::string method, std::string request);
  Future<pb::LeaseReply> Grant(std::int64_t id);
  Future<Duration> RenewOne(std::int64_t lease);
  // Makes `filling_` a lease with room.
  Future<void> FindRoom();
  Future<void> Recount(std::int64_t lease);
  Future<void> AddExtra();

  std::shared_ptr<Connection> connection_;
  std::int64_t seconds_ = 0;
  std::int64_t own_ = 0;
  // The session's own among them.
  std::map<std::int64_t, Load> leases_;
  // Takes the next put.
  std::int64_t filling_ = 0;
  // The last one that FindRoom looked at, as it goes round.
  std::int64_t revisited_ = 0;
};

}  // namespace metastore::internal::etcd
