#include "backends/etcd/leases.h"

#include <algorithm>
#include <array>
#include <chrono>

#include "core/async.h"

namespace metastore::internal::etcd {
namespace {

// A put then costs etcd under half a millisecond of checks.
constexpr std::size_t kKeysPerLease = 256;
// Each takes a call in every heartbeat.
constexpr std::size_t kMaxLeases = 512;

constexpr int kRandomBits = 48;
constexpr std::uint64_t kExtraMark = 0x6d73;

std::string RefTo(std::int64_t lease) {
  pb::LeaseRef ref;
  ref.set_id(lease);
  return ref.SerializeAsString();
}

}  // namespace

bool MayBeExtraLease(SessionId lease) { return lease >> kRandomBits == kExtraMark; }

Future<Duration> Leases::Open(Duration timeout) {
  const auto self = shared_from_this();
  seconds_ = std::chrono::ceil<std::chrono::seconds>(timeout).count();
  const auto granted = co_await Grant(0);
  METASTORE_CO_CHECK(granted);
  own_ = filling_ = granted->id();
  seconds_ = granted->seconds();
  leases_[own_].usable = true;
  co_return Duration(std::chrono::seconds(seconds_));
}

Future<Duration> Leases::Renew() {
  const auto self = shared_from_this();
  std::vector<Future<Duration>> renewals;
  renewals.reserve(leases_.size());
  for (const auto& each : leases_) renewals.push_back(RenewOne(each.first));
  Duration shortest = Duration::max();
  for (Future<Duration>& renewal : renewals) {
    const auto granted = co_await renewal;
    METASTORE_CO_CHECK(granted);
    shortest = std::min(shortest, *granted);
  }
  co_return shortest;
}

std::vector<std::string> Leases::Refs() const {
  std::vector<std::string> refs;
  for (const auto& [lease, load] : leases_) {
    refs.insert(lease == own_ ? refs.begin() : refs.end(), RefTo(lease));
  }
  return refs;
}

Future<std::vector<std::int64_t>> Leases::Reserve(std::size_t count) {
  const auto self = shared_from_this();
  std::vector<std::int64_t> reserved;
  bool may_spread = count > 0 && connection_->has_role();
  while (reserved.size() < count) {
    if (may_spread && leases_.at(filling_).keys >= kKeysPerLease) {
      // A crowded lease is only slow. If etcd is down or full, the puts will say so themselves.
      const absl::Status found = co_await FindRoom();
      may_spread = found.ok();
    }
    Load& load = leases_.at(filling_);
    ++load.keys;
    ++load.puts_in_flight;
    reserved.push_back(filling_);
  }
  co_return std::move(reserved);
}

void Leases::Finish(std::span<const std::int64_t> reserved) {
  for (const std::int64_t lease : reserved) --leases_.at(lease).puts_in_flight;
}

// Repeating any of these calls is harmless: a lease that nobody learns of holds nothing, and runs
// out.
Future<pb::LeaseReply> Leases::CallLease(std::string method, std::string request) {
  auto call = connection_->Call(std::move(method), std::move(request), Effect::kReads);
  const auto bytes = co_await call;
  METASTORE_CO_CHECK(bytes);
  pb::LeaseReply reply;
  const absl::Status parsed = Parse(*bytes, reply, Effect::kReads);
  METASTORE_CO_CHECK(parsed);
  if (reply.id() == 0) co_return MakeError(Error::kUnavailable, "etcd's reply named no lease");
  co_return std::move(reply);
}

Future<pb::LeaseReply> Leases::Grant(std::int64_t id) {
  pb::GrantRequest request;
  request.set_seconds(seconds_);
  request.set_id(id);
  return CallLease("Lease/LeaseGrant", request.SerializeAsString());
}

Future<Duration> Leases::RenewOne(std::int64_t lease) {
  const auto self = shared_from_this();
  auto call = CallLease(std::string(kKeepAliveMethod), RefTo(lease));
  const auto renewed = co_await call;
  METASTORE_CO_CHECK(renewed);
  if (renewed->seconds() <= 0) co_return connection_->Expire("etcd has expired the lease");
  co_return Duration(std::chrono::seconds(renewed->seconds()));
}

// Records that come and go leave room on the lease in use. Going round the others finds the room
// that older records have left, so the number of leases follows the number of live records.
Future<void> Leases::FindRoom() {
  auto next = leases_.upper_bound(revisited_);
  if (next == leases_.end()) next = leases_.begin();
  revisited_ = next->first;
  const std::array<std::int64_t, 2> candidates = {filling_, revisited_};
  for (const std::int64_t lease : candidates) {
    const Load& load = leases_.at(lease);
    if (!load.usable || load.puts_in_flight > kKeysPerLease / 2) continue;
    const absl::Status counted = co_await Recount(lease);
    METASTORE_CO_CHECK(counted);
    if (load.keys > kKeysPerLease / 2) continue;
    filling_ = lease;
    co_return absl::OkStatus();
  }
  if (leases_.size() < kMaxLeases) co_return co_await AddExtra();
  // From here on the leases take turns at growing.
  if (next->second.usable) filling_ = next->first;
  leases_.at(filling_).keys = 0;
  co_return absl::OkStatus();
}

Future<void> Leases::Recount(std::int64_t lease) {
  pb::LeaseQuery query;
  query.set_id(lease);
  query.set_list_keys(true);
  Load& load = leases_.at(lease);
  const std::size_t in_flight = load.puts_in_flight;
  auto call = connection_->Call("Lease/LeaseTimeToLive", query.SerializeAsString(), Effect::kReads);
  const auto bytes = co_await call;
  METASTORE_CO_CHECK(bytes);
  pb::LeaseKeys listed;
  const absl::Status parsed = Parse(*bytes, listed, Effect::kReads);
  METASTORE_CO_CHECK(parsed);
  load.keys = listed.keys().size() + std::max(in_flight, load.puts_in_flight);
  co_return absl::OkStatus();
}

Future<void> Leases::AddExtra() {
  const std::uint64_t random = connection_->loop().Random() >> (64 - kRandomBits);
  const auto lease = static_cast<std::int64_t>(kExtraMark << kRandomBits | random);
  const auto granted = co_await Grant(lease);
  METASTORE_CO_CHECK(granted);

  pb::Txn txn;
  pb::Put& owner = *txn.add_then()->mutable_put();
  owner.set_key(connection_->layout().OwnerKey(lease));
  owner.set_value(std::to_string(own_));
  owner.set_lease(lease);
  const auto written = co_await connection_->TransactPuts(std::move(txn));
  METASTORE_CO_CHECK(written);

  // A heartbeat that was sent since the grant has left this lease out, and yet extends the session.
  // Every later one includes it, so one renewal from now covers the difference.
  Load& load = leases_[lease];
  const auto renewed = co_await RenewOne(lease);
  METASTORE_CO_CHECK(renewed);
  load.usable = true;
  filling_ = lease;
  co_return absl::OkStatus();
}

}  // namespace metastore::internal::etcd
