#pragma once

#include <map>
#include <vector>

#include "core/call_queue.h"

namespace metastore::internal {

// The calls that have not completed, by deadline. Most have the store's default timeout, and so
// fall due in the order of their arrival. Only the others need sorting.
class Deadlines {
 public:
  explicit Deadlines(Duration default_timeout) : default_timeout_(default_timeout) {}

  // Gives the call its deadline. `now` must never fall.
  void Add(Call& call, Time now);
  void Remove(Call& call);

  bool empty() const { return size_ == 0; }
  std::size_t size() const { return size_; }
  // The one that is due first. There must be one.
  Call& earliest() const;
  std::vector<CallRef> All() const;

 private:
  const Duration default_timeout_;
  CallList<&Call::by_arrival_> usual_;
  std::multimap<Time, Call*> others_;
  std::size_t size_ = 0;
};

}  // namespace metastore::internal
