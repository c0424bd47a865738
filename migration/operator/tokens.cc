// Clients learn of a new epoch one by one. If the marker simply changed, one that had heard could
// hand a lock to one that had not, and the token would go back. So a raise takes two steps:
//
//   1. The marker becomes a proposal, with the old epoch. Each member stops writing, and says so in
//      its member record. One that registers later reads the proposal before it first writes.
//   2. When all have, the marker gets the new epoch. No client writes again before it has read it.
//
// The proposal looks like that of a migration into the store, since every release answers those.
// It also keeps coordinators away. It carries the marker that it replaced, so anyone can put that
// back; that and step 2 are swaps of one record, so only one of them wins.
#include <fmt/core.h>
#include <metastore/tokens.h>

#include <algorithm>

#include "core/store_core.h"
#include "migration/raise.h"

namespace metastore {
namespace internal {
namespace {

using std::chrono::seconds;

// It is no URL, so no client looks for a source.
constexpr std::string_view kRaiseSource = "a raise of fencing tokens";
constexpr Duration kLongestProposal = kLongestRaisePause / 2;
// Clients work for this long between two proposals, unless those that were silent go sooner.
constexpr Duration kRestBetweenProposals = seconds(10);

absl::Status CheckNoMigration(const Control& control, const Url& url) {
  const bool filling =
      control.marker.state == Marker::State::kProposed && !MarkerBeforeRaise(control);
  if (!filling && !control.claim && !control.flag.pauses() &&
      control.flag.phase != MigrationPhase::kCompleted) {
    return absl::OkStatus();
  }
  return MakeError(Error::kMigrationFailed,
                   fmt::format("cannot raise the tokens of {} during a migration; wait for its "
                               "end, or abort it",
                               url.ToString()));
}

// The members that have not acknowledged `attempt`, as soon as there are none or `deadline` passes.
// With `among`, only those members count.
Future<std::vector<Member>> AwaitMembers(std::shared_ptr<Session> session, std::string attempt,
                                         Time deadline, const std::vector<Member>* among) {
  EventLoop& loop = session->loop();
  Backoff backoff(kRequestRetry);
  while (true) {
    auto members = co_await ReadMembers(session);
    METASTORE_CO_CHECK(members);
    std::erase_if(*members, [&](const Member& member) {
      return member.is_operator || member.acknowledged == attempt ||
             (among != nullptr && std::ranges::count(*among, member.path, &Member::path) == 0);
    });
    if (members->empty() || loop.Now() >= deadline) co_return members;
    (void)co_await Sleep(loop, backoff.Next(loop));
  }
}

class Raiser {
 public:
  Raiser(std::shared_ptr<StoreCore> core, std::uint32_t epoch)
      : core_(std::move(core)),
        epoch_(epoch),
        deadline_(Now() + core_->options().timeout + core_->options().session_timeout) {}

  Future<std::uint32_t> Run() {
    Backoff backoff(kRequestRetry);
    while (true) {
      const auto route = co_await core_->CurrentRoute();
      if (!route.ok()) co_return Outcome(route.status());
      // The store may have moved away as part of a larger one.
      const absl::Status admitted = route->admit ? route->admit(kMarkerPath) : absl::OkStatus();
      if (!admitted.ok()) co_return Outcome(admitted);
      const auto epoch = co_await Try(route->session);
      if (epoch.ok()) co_return epoch;
      const Error kind = ErrorOf(epoch);
      const bool passing =
          IsTransient(epoch.status()) || kind == Error::kTimeout || kind == Error::kBadVersion;
      if (kind == Error::kBadVersion && Now() >= deadline_) {
        co_return Outcome(MakeError(Error::kTimeout, MessageOf(epoch.status()) + "; try again"));
      }
      if (!passing || Now() >= deadline_) co_return Outcome(epoch.status());
      const absl::Status slept = co_await core_->Sleep(backoff.Next(*core_->loop()));
      if (!slept.ok()) co_return Outcome(slept);
    }
  }

 private:
  Time Now() const { return core_->loop()->Now(); }

  absl::Status Outcome(const absl::Status& error) const {
    if (!in_doubt_) return error;
    return MakeError(Error::kOutcomeUnknown,
                     "the tokens may have been raised; do it again: " + MessageOf(error));
  }

  Future<std::uint32_t> Try(std::shared_ptr<Session> session) {
    METASTORE_CO_CHECK(session->full());
    const auto control = co_await ReadControl(session);
    METASTORE_CO_CHECK(control);
    const absl::Status idle = CheckNoMigration(*control, session->url());
    METASTORE_CO_CHECK(idle);
    const Marker before = control->marker;
    if (before.epoch >= epoch_) co_return before.epoch;
    // If its raiser is dead, this store's own client withdraws it before long.
    if (before.state == Marker::State::kProposed) {
      co_return MakeError(Error::kTimeout, "another raise of fencing tokens is under way");
    }

    Marker proposed;
    proposed.state = Marker::State::kProposed;
    proposed.source = kRaiseSource;
    proposed.attempt = fmt::format("raise-{:016x}", session->loop().Random());
    proposed.epoch = before.epoch;
    Json json = *Json::Parse(proposed.Serialize());
    Write write = Write::Put(kMarkerPath, json.Set("before", before.Serialize()).Dump());
    const auto proposal = co_await Swap(session, control->marker_record, write);
    METASTORE_CO_CHECK(proposal);

    const auto silent = co_await Gather(session, proposed.attempt);
    if (silent.ok() && silent->empty()) co_return co_await Commit(session, *proposal, before);
    const absl::Status withdrawn = co_await WithdrawRaise(session, *proposal, before);
    METASTORE_CO_CHECK(silent);
    METASTORE_CO_CHECK(withdrawn);
    // A client that died keeps its member record until its session expires.
    const Time rest_ends = std::min(deadline_, Now() + kRestBetweenProposals);
    (void)co_await AwaitMembers(session, proposed.attempt, rest_ends, &*silent);
    co_return MakeError(
        Error::kTimeout,
        fmt::format("cannot raise the tokens of {}: {} does not answer; stop it, or try again",
                    session->url().ToString(), silent->front().label));
  }

  // Gives the members that have not paused for the proposal in time.
  Future<std::vector<Member>> Gather(std::shared_ptr<Session> session, std::string attempt) {
    // A coordinator claims the store and then reads the marker, so one of us sees the other.
    const auto control = co_await ReadControl(session);
    METASTORE_CO_CHECK(control);
    const absl::Status idle = CheckNoMigration(*control, session->url());
    METASTORE_CO_CHECK(idle);
    co_return co_await AwaitMembers(session, attempt, Now() + kLongestProposal, nullptr);
  }

  Future<std::uint32_t> Commit(std::shared_ptr<Session> session, Record proposal, Marker raised) {
    raised.epoch = epoch_;
    Write write = Write::Put(kMarkerPath, raised.Serialize());
    const auto committed = co_await Swap(session, proposal, write);
    in_doubt_ = in_doubt_ || IsTransient(committed.status());
    METASTORE_CO_CHECK(committed);
    co_return epoch_;
  }

  const std::shared_ptr<StoreCore> core_;
  const std::uint32_t epoch_;
  const Time deadline_;
  // A session ended while it was writing the new epoch.
  bool in_doubt_ = false;
};

Future<std::uint32_t> RaiseTo(std::shared_ptr<StoreCore> core, std::uint32_t epoch) {
  // This client may have seen later tokens than its caller knows of.
  const std::uint32_t least = std::min(core->continuity().least_epoch(), kMaxEpoch);
  Raiser raiser(core, std::max(epoch, least));
  co_return co_await raiser.Run();
}

}  // namespace

std::optional<Marker> MarkerBeforeRaise(const Control& control) {
  if (control.marker.state != Marker::State::kProposed || control.marker.source != kRaiseSource) {
    return std::nullopt;
  }
  const Json json = Json::Parse(control.marker_record->value).value_or(Json());
  const absl::StatusOr<Marker> before = Marker::Parse(json["before"].AsString().value_or(""));
  return before.ok() ? std::optional(*before) : std::nullopt;
}

Future<void> WithdrawRaise(std::shared_ptr<Session> session, Record proposal, Marker before) {
  Write write = Write::Put(kMarkerPath, before.Serialize());
  const auto written = co_await Swap(session, proposal, write);
  co_return ErrorOf(written) == Error::kBadVersion ? absl::OkStatus() : written.status();
}

}  // namespace internal

Future<std::uint32_t> RaiseTokens(const Store& store, Token above) {
  const auto core = internal::StoreAccess::CoreOf(store);
  absl::Status valid;
  if (above < 0) {
    valid = MakeError(Error::kInvalidArgument,
                      fmt::format("{} is no fencing token: those are positive", above));
  } else if (internal::EpochOf(above) >= internal::kMaxEpoch) {
    valid = MakeError(Error::kInvalidArgument,
                      fmt::format("fencing tokens have no room above {}; the most is {}", above,
                                  internal::LastTokenOf(internal::kMaxEpoch - 1)));
  } else if (core->options().read_only) {
    valid = MakeError(Error::kReadOnly, "cannot raise tokens: the store was opened read-only");
  }
  if (!valid.ok()) return core->Refuse<std::uint32_t>(std::move(valid));
  return core->Run([core, above] { return internal::RaiseTo(core, internal::EpochOf(above) + 1); });
}

}  // namespace metastore
