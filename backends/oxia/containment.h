// Backend::ContainWrites: sends the session's persistent writes under a fence, and closes that
// fence before it reports that one of them went unanswered. The next write opens another.
#pragma once

#include <string>
#include <vector>

#include "backends/oxia/fences.h"
#include "backends/oxia/keyspace.h"

namespace metastore::internal::oxia {

class Containment {
 public:
  Containment(Keyspace& keys, Fences& fences)
      : keys_(keys), router_(keys.router()), fences_(fences) {}

  void Start();
  void Stop();

 private:
  Future<std::vector<Result<Meta>>> Write(std::vector<Mutation> mutations);
  Future<FencePtr> CurrentFence();
  Future<void> CloseSurely(std::string name);

  Keyspace& keys_;
  Router& router_;
  Fences& fences_;
  // The fence that was opened last; empty if there is none. It may have been closed since.
  std::string current_;
  // Lets one write at a time open it.
  Slots opening_;
};

}  // namespace metastore::internal::oxia
