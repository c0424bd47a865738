#include "locks/resource_lock_rules.h"

namespace metastore::internal {
namespace {

// How long a write that only a version protects may wait to be sent. It doubles with each miss, so
// that a store whose queue is always long still gets it out.
constexpr Duration kReadShelfLife = std::chrono::seconds(1);
constexpr int kMaxShelfLifeDoublings = 6;

}  // namespace

Step NextStep(const Intent& intent, const std::optional<Record>& found) {
  if (!found) return intent.released ? Step::kNothing : Step::kCreate;
  const Stat& stat = found->stat;
  if (intent.released) {
    const bool ours = stat.in_this_session || stat.created_by_self || intent.from_earlier_session;
    return ours ? Step::kDelete : Step::kNothing;
  }
  if (stat.in_this_session) {
    const bool fits = found->value == intent.value && stat.revision > intent.spent_token;
    return fits ? Step::kKeep : Step::kRewrite;
  }
  // An earlier session of ours made it, and the server will delete it when that one expires.
  if (stat.created_by_self) return Step::kAdopt;
  if (intent.from_earlier_session) return Step::kReplace;
  return stat.ephemeral && intent.may_take_over ? Step::kTakeOver : Step::kYield;
}

void UnansweredPuts::Add(bool creates) {
  creates_ = creates || MayCreate();
  replaces_ = !creates || MayReplace();
  ++count_;
}

void UnansweredPuts::NoteChange(const Stat& before, const Stat& after) {
  // A raise or a migration changes every revision, so across one a change proves nothing.
  const bool comparable = before.revision == 0 || before.version.epoch() == after.version.epoch();
  if (comparable && count_ > 0) --count_;
}

bool ReadFreshness::Admit(std::uint64_t gaps, Time now) {
  if (turnovers_ + gaps != hints_at_read_) return false;
  if (now - read_at_ <= kReadShelfLife * (1 << late_writes_)) return true;
  late_writes_ = std::min(late_writes_ + 1, kMaxShelfLifeDoublings);
  return false;
}

}  // namespace metastore::internal
