#include "core/turns.h"

#include <algorithm>
#include <utility>

#include "core/check.h"

namespace metastore::internal {

bool Turns::Join(Call& call) {
  for (const std::string& path : call.paths()) {
    const auto [turn, free] =
        call.writes() ? paths_.try_emplace(path) : std::pair(paths_.find(path), false);
    if (free || turn == paths_.end()) continue;
    turn->second.push_back(&call);
    ++call.turns_awaited_;
  }
  call.joined_ = call.writes() || call.turns_awaited_ > 0;
  return call.turns_awaited_ == 0;
}

std::vector<Call*> Turns::Leave(Call& call) {
  std::vector<Call*> ready;
  if (!std::exchange(call.joined_, false)) return ready;
  for (const std::string& path : call.paths()) {
    const auto turn = paths_.find(path);
    METASTORE_CHECK(turn != paths_.end());
    if (turn->first.data() != path.data()) {
      const auto place = std::ranges::find(turn->second, &call);
      METASTORE_CHECK(place != turn->second.end());
      turn->second.erase(place);
      continue;
    }
    std::list<Call*> waiting = std::move(turn->second);
    paths_.erase(turn);
    while (!waiting.empty()) {
      Call& next = *waiting.front();
      waiting.pop_front();
      next.joined_ = next.writes();
      if (--next.turns_awaited_ == 0) ready.push_back(&next);
      if (!next.writes()) continue;
      paths_.emplace(*std::ranges::find(next.paths(), path), std::move(waiting));
      break;
    }
  }
  return ready;
}

}  // namespace metastore::internal
