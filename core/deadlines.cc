#include "core/deadlines.h"

#include <algorithm>

namespace metastore::internal {
namespace {

constexpr Duration kLongestTimeout = std::chrono::hours(24 * 365);

}  // namespace

void Deadlines::Add(Call& call, Time now) {
  const Duration timeout = call.timeout().value_or(default_timeout_);
  call.arrived_ = now;
  call.deadline_ = now + std::clamp(timeout, Duration::zero(), kLongestTimeout);
  ++size_;
  if (timeout == default_timeout_) return usual_.Insert(call, nullptr);
  call.by_deadline_ = others_.emplace_hint(others_.end(), call.deadline_, &call);
}

void Deadlines::Remove(Call& call) {
  --size_;
  if (!call.by_deadline_) return usual_.Remove(call);
  others_.erase(*call.by_deadline_);
}

Call& Deadlines::earliest() const {
  Call* const usual = usual_.first();
  const bool other =
      usual == nullptr || (!others_.empty() && others_.begin()->first < usual->deadline_);
  return other ? *others_.begin()->second : *usual;
}

std::vector<CallRef> Deadlines::All() const {
  std::vector<CallRef> calls;
  calls.reserve(size_);
  for (Call* call = usual_.first(); call != nullptr; call = decltype(usual_)::After(*call)) {
    calls.emplace_back(*call);
  }
  for (const auto& [deadline, call] : others_) calls.emplace_back(*call);
  std::ranges::stable_sort(calls, {}, [](const CallRef& call) { return call->deadline_; });
  return calls;
}

}  // namespace metastore::internal
