// A barrier's state is a count that only rises, by compare-and-set, in a record that is never
// deleted. A waiter compares the count with the one at which it began, so however long it was away,
// it can tell whether the barrier has opened.
//
//                    even count            odd count
//   Barrier          open                  closed
//   DoubleBarrier    members gather        members are inside; the round is half the count
#include <fmt/core.h>
#include <metastore/barrier.h>
#include <algorithm>

#include "core/path.h"
#include "core/text.h"
#include "locks/resource_lock_impl.h"
#include "recipes/document.h"
#include "recipes/waiting.h"

namespace metastore {
namespace internal {
namespace {

struct BarrierState {
  std::uint64_t generation = 0;
};

absl::StatusOr<BarrierState> ParseBarrier(const Json& json) {
  const absl::StatusOr<std::uint64_t> generation = CountIn(json, "generation");
  if (!generation.ok()) return generation.status();
  return BarrierState{*generation};
}

// The count of one barrier. Belongs to the loop, and must outlive its calls.
class BarrierCount {
 public:
  BarrierCount(std::shared_ptr<StoreCore> core, std::string path)
      : core_(std::move(core)), path_(std::move(path)) {}

  // Raises the count by one if `should` says so of it, and gives the count as it is then.
  Future<std::uint64_t> RaiseIf(std::function<bool(std::uint64_t)> should, InDoubt in_doubt) {
    std::uint64_t count = 0;
    // Only what was seen before this call began: the replies of overlapping calls have no order.
    const std::uint64_t known = seen_;
    auto edit = [&](const Erased& decoded) -> absl::StatusOr<std::optional<Json>> {
      if (!breaks_) breaks_ = core_->continuity().breaks();
      if (absl::Status same = CheckSameHistory(*core_, *breaks_, path_); !same.ok()) return same;
      count = StateOf<BarrierState>(decoded).generation;
      if (count < known) return MakeError(Error::kCorrupt, "it was deleted or set back");
      seen_ = std::max(seen_, count);
      if (!should(count)) return std::nullopt;
      return NextDocument(count++);
    };
    Future<std::optional<Record>> writing = std::make_shared<Rewriter>(core_)->Rewrite(
        path_, EditDocument(path_, DecodeDocument<BarrierState, ParseBarrier>, edit), in_doubt);
    const Result<std::optional<Record>> written = co_await writing;
    METASTORE_CO_CHECK(written);
    co_return count;
  }
  Future<std::uint64_t> RaiseFrom(std::uint64_t from) {
    return RaiseIf([from](std::uint64_t count) { return count == from; }, InDoubt::kRepeat);
  }
  Future<std::uint64_t> Read() {
    return RaiseIf([](std::uint64_t /*count*/) { return false; }, InDoubt::kRepeat);
  }

 private:
  const std::shared_ptr<StoreCore> core_;
  const std::string path_;
  // From the first read on: Continuity::breaks, and the highest count.
  std::optional<std::uint64_t> breaks_;
  std::uint64_t seen_ = 0;
};

bool IsOdd(std::uint64_t count) { return count % 2 == 1; }

Future<void> AwaitOpening(std::shared_ptr<StoreCore> core, std::string path, Look look,
                          WaitOptions options, std::stop_token cancel) {
  const auto waiters = std::make_shared<PathWaiters>(core, path);
  Future<bool> waiting = waiters->Until(std::move(look), options, std::move(cancel));
  const Result<bool> opened = co_await waiting;
  if (!opened.ok() || *opened) co_return opened.status();
  co_return MakeError(Error::kTimeout, fmt::format("the barrier {} did not open within {}",
                                                   Quote(path), FormatDuration(*options.wait)));
}

// Barrier.

std::string GatePath(std::string_view barrier) { return JoinPath(barrier, "gate"); }

absl::Status CheckGatePath(std::string_view barrier) {
  const absl::Status valid = CheckUserPath(barrier);
  return valid.ok() ? ValidatePath(GatePath(barrier)) : valid;
}

Future<void> MoveGate(std::shared_ptr<StoreCore> core, std::string path, bool closed) {
  BarrierCount gate(core, GatePath(path));
  // A second try after a lost reply could undo what someone else has done since.
  Future<std::uint64_t> moving = gate.RaiseIf(
      [closed](std::uint64_t count) { return IsOdd(count) != closed; }, InDoubt::kCheck);
  const auto count = co_await moving;
  co_return count.status();
}

Future<void> SetGate(const Store& store, const std::string& path, bool closed) {
  const auto& core = StoreAccess::CoreOf(store);
  if (absl::Status valid = CheckGatePath(path); !valid.ok()) return core->Refuse<void>(valid);
  return core->Run([core, path, closed] { return MoveGate(core, path, closed); });
}

struct GateWaiter {
  Future<bool> HasOpened() {
    const auto count = co_await gate.Read();
    METASTORE_CO_CHECK(count);
    if (!first_count) first_count = *count;
    co_return !IsOdd(*count) || *count > *first_count;
  }

  BarrierCount gate;
  std::optional<std::uint64_t> first_count = std::nullopt;
};

}  // namespace

// One member of a DoubleBarrier. Its place is a resource lock named ROUND-PARTIES-NAME, which comes
// back by itself after a lost session. The round in the name keeps those who are quick to enter
// again apart from those who have yet to leave. Belongs to the loop.
struct BarrierMember {
  BarrierMember(std::shared_ptr<StoreCore> open, std::string_view barrier, int number,
                std::string_view member)
      : core(std::move(open)),
        path(barrier),
        members(JoinPath(barrier, "members")),
        parties(number),
        name(member),
        phase(core, JoinPath(barrier, "phase")) {}

  std::string PlacePath(std::uint64_t in_round) const {
    return fmt::format("{}/{}-{}-{}", members, in_round, parties, name);
  }

  // The numbers of parties that the members of `round` gave, one for each.
  Future<std::vector<int>> ListRound() const {
    Future<std::vector<std::string>> listing = core->Children(members, {.fresh = true});
    const auto names = co_await listing;
    METASTORE_CO_CHECK(names);
    std::vector<int> numbers;
    for (std::string_view rest : *names) {
      if (ParseNumber<std::uint64_t>(TakeUntil(rest, '-')) != round) continue;
      numbers.push_back(ParseNumber<int>(TakeUntil(rest, '-')).value_or(0));
    }
    co_return numbers;
  }

  absl::Status CheckParties(const std::vector<int>& given) const {
    for (const int theirs : given) {
      if (theirs == parties) continue;
      return MakeError(Error::kInvalidArgument,
                       fmt::format("the barrier {} has a member that counts on {} parties, not {}",
                                   Quote(path), theirs, parties));
    }
    return absl::OkStatus();
  }

  Future<void> Join(LockHandle& place) {
    std::vector<int> others;
    auto count = co_await phase.Read();
    while (true) {
      METASTORE_CO_CHECK(count);
      round = *count / 2;
      auto listed = co_await ListRound();
      METASTORE_CO_CHECK(listed);
      others = *std::move(listed);
      if (!IsOdd(*count) || !others.empty()) break;
      // The members of the last round have died, or left without waiting, so no one has ended it.
      count = co_await phase.RaiseFrom(*count);
    }
    const absl::Status agreed = CheckParties(others);
    METASTORE_CO_CHECK(agreed);
    if (abandoned) co_return MakeError(Error::kCancelled, "the wait is over");
    joined_in = core->tenure();
    const auto lock = std::make_shared<ResourceLockImpl>(core, PlacePath(round), name);
    Future<void> acquiring = lock->Acquire({}, nullptr);
    const absl::Status granted = co_await acquiring;
    if (granted.ok()) place = LockAccess::Wrap<ResourceLock>(lock);
    co_return granted;
  }

  Future<bool> HasStarted(LockHandle& place) {
    while (true) {
      if (place.path().empty()) {
        const absl::Status joined = co_await Join(place);
        METASTORE_CO_CHECK(joined);
      }
      const auto count = co_await phase.Read();
      METASTORE_CO_CHECK(count);
      // A round cannot end while a place that it counted is there. So if it has ended, and our
      // place has stayed all along, then that came too late and we join the next round.
      if (*count <= 2 * round + 1 || !joined_in || joined_in != core->tenure()) break;
      place = LockHandle();
    }
    co_return co_await HasPassed(2 * round);
  }

  // Whether the count is above `from`. It raises the count if the round's members allow that.
  Future<bool> HasPassed(std::uint64_t from) {
    auto count = co_await phase.Read();
    METASTORE_CO_CHECK(count);
    if (*count > from) co_return true;
    const auto present = co_await ListRound();
    METASTORE_CO_CHECK(present);
    if (abandoned) co_return false;
    if (!IsOdd(from)) {
      const absl::Status agreed = CheckParties(*present);
      METASTORE_CO_CHECK(agreed);
    }
    if (IsOdd(from) ? !present->empty() : std::ssize(*present) < parties) co_return false;
    count = co_await phase.RaiseFrom(from);
    METASTORE_CO_CHECK(count);
    co_return true;
  }

  static Future<BarrierPass> Enter(std::shared_ptr<BarrierMember> member, WaitOptions options,
                                   std::stop_token cancel) {
    // If the wait fails, the place is released once the last look is over.
    const auto pass = std::make_shared<BarrierPass>();
    pass->member_ = member;
    Look look = [member, pass] { return member->HasStarted(pass->place_); };
    Future<void> waiting =
        AwaitOpening(member->core, member->path, std::move(look), options, std::move(cancel));
    const absl::Status started = co_await waiting;
    if (started.ok()) co_return std::move(*pass);
    member->abandoned = true;
    pass->place_.Release().Detach();
    co_return started;
  }

  const std::shared_ptr<StoreCore> core;
  const std::string path;
  const std::string members;
  const int parties;
  const std::string name;
  BarrierCount phase;
  // The one that it has joined, or is about to.
  std::uint64_t round = 0;
  std::shared_ptr<const Tenure> joined_in;
  // Enter has failed. A look that is still running must then neither join nor start the round.
  bool abandoned = false;
};

}  // namespace internal

Future<void> Barrier::Close() const { return internal::SetGate(store_, path_, /*closed=*/true); }

Future<void> Barrier::Open() const { return internal::SetGate(store_, path_, /*closed=*/false); }

Future<void> Barrier::Wait(WaitOptions options, std::stop_token cancel) const {
  const auto& core = internal::StoreAccess::CoreOf(store_);
  if (absl::Status valid = internal::CheckGatePath(path_); !valid.ok()) {
    return core->Refuse<void>(std::move(valid));
  }
  const auto waiter = std::make_shared<internal::GateWaiter>(
      internal::GateWaiter{.gate = {core, internal::GatePath(path_)}});
  return core->Run([core, path = path_, waiter, options, cancel = std::move(cancel)] {
    const internal::Look look = [waiter] { return waiter->HasOpened(); };
    return internal::AwaitOpening(core, path, look, options, cancel);
  });
}

Future<BarrierPass> DoubleBarrier::Enter(std::string_view member, WaitOptions options,
                                         std::stop_token cancel) const {
  const auto& core = internal::StoreAccess::CoreOf(store_);
  if (absl::Status valid = internal::CheckUserPath(path_); !valid.ok()) {
    return core->Refuse<BarrierPass>(std::move(valid));
  }
  const auto refuse = [&](std::string_view why) {
    return core->Refuse<BarrierPass>(
        MakeError(Error::kInvalidArgument,
                  fmt::format("cannot enter the barrier {}: {}", internal::Quote(path_), why)));
  };
  if (parties_ < 1) return refuse(fmt::format("it needs at least one party, not {}", parties_));
  if (member.empty() || member.find('/') != std::string_view::npos) {
    return refuse(fmt::format("the name {} is empty or has a slash", internal::Quote(member)));
  }
  const auto joining = std::make_shared<internal::BarrierMember>(core, path_, parties_, member);
  const std::string longest = joining->PlacePath(UINT64_MAX);
  if (absl::Status valid = internal::CheckLockRecord(*core, longest, ""); !valid.ok()) {
    return core->Refuse<BarrierPass>(std::move(valid));
  }
  return core->Run([joining, options, cancel = std::move(cancel)] {
    return internal::BarrierMember::Enter(joining, options, cancel);
  });
}

Future<void> BarrierPass::Leave(WaitOptions options, std::stop_token cancel) const {
  if (!member_) return internal::Succeeded();
  // The lock keeps trying to delete its record, and a listing shows when that is done.
  place_.Release().Detach();
  return member_->core->Run([member = member_, options, cancel = std::move(cancel)] {
    const internal::Look look = [member] { return member->HasPassed(2 * member->round + 1); };
    return internal::AwaitOpening(member->core, member->path, look, options, cancel);
  });
}

}  // namespace metastore
