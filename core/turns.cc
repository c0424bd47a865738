#include "core/turns.h"

#include <algorithm>
#include <utility>

#include "core/check.h"

namespace metastore::internal {

bool Turns::Join(Call& call) {
  for (const std::string& path : call.request.paths()) {
    auto turn = paths_.find(path);
    if (turn != paths_.end()) {
      turn->second.push_back(&call);
      ++call.turns_awaited;
    } else if (call.writes()) {
      paths_.try_emplace(path);
    }
  }
  call.joined = call.writes() || call.turns_awaited > 0;
  return call.turns_awaited == 0;
}

std::vector<Call*> Turns::Leave(Call& call) {
  std::vector<Call*> ready;
  if (!std::exchange(call.joined, false)) return ready;
  for (const std::string& path : call.request.paths()) {
    const auto turn = paths_.find(path);
    METASTORE_CHECK(turn != paths_.end());
    std::list<Call*>& waiting = turn->second;
    const auto place = call.turns_awaited > 0 ? std::ranges::find(waiting, &call) : waiting.end();
    if (place != waiting.end()) {
      waiting.erase(place);
      continue;
    }
    bool taken = false;
    for (; !taken && !waiting.empty(); waiting.pop_front()) {
      Call* next = waiting.front();
      taken = next->joined = next->writes();
      if (--next->turns_awaited == 0) ready.push_back(next);
    }
    if (!taken) paths_.erase(turn);
  }
  return ready;
}

}  // namespace metastore::internal
