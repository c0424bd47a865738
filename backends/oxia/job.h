// One write on its way through the steps of a Writer.
#pragma once

#include <metastore/backend.h>

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "backends/oxia/tree.h"
#include "core/path.h"

namespace metastore::internal::oxia {

// What Inspect has learned about the path of a write. Each round starts without any.
struct Inspection {
  Inspection() = default;

  bool exists = false;
  // It may have children.
  bool persistent = false;
  // The write applies only at this version, and otherwise goes round again.
  std::optional<std::int64_t> version;
  // The write goes to another shard than the path's own: to that of this hash.
  std::optional<std::uint32_t> route;
  // What the put says: the write's own placement, or the one that the record has.
  std::shared_ptr<const Placement> placement;
  // The record, if the write's placement takes it from another shard.
  std::optional<Item> source;
  // The copies that the record hides, which a delete must not bring to light.
  std::vector<Item> shadowed;
  std::optional<std::int64_t> marker_version;
};

struct Job {
  explicit Job(Write what) : write(std::move(what)) {}

  // With its number, if the put is sequential.
  const std::string& path() const { return write.sequential ? numbered : write.path; }
  bool done() const { return result.has_value(); }
  bool succeeded() const { return result && result->ok(); }

  Write write;
  // What `write.fence` names.
  FencePtr fence;
  std::string numbered;
  std::int64_t number = 0;
  Inspection seen;
  std::optional<Result<Meta>> result;
  // A delete of `seen.source` has been sent, and may have been applied.
  bool evicting = false;
};

using Jobs = std::vector<Job*>;

template <typename Predicate>
Jobs Select(const Jobs& jobs, Predicate wanted) {
  Jobs selected;
  for (Job* job : jobs) {
    if (wanted(*job)) selected.push_back(job);
  }
  return selected;
}

// In the order in which each fence first comes. Those without one are a group too.
inline std::vector<Jobs> GroupByFence(const Jobs& jobs) {
  std::vector<Jobs> groups;
  std::map<const Fence*, std::size_t> places;
  for (Job* job : jobs) {
    const auto [place, is_new] = places.try_emplace(job->fence.get(), groups.size());
    if (is_new) groups.emplace_back();
    groups[place->second].push_back(job);
  }
  return groups;
}

inline std::vector<std::string> PathsOf(const Jobs& jobs) {
  std::vector<std::string> paths;
  paths.reserve(jobs.size());
  for (const Job* job : jobs) paths.push_back(job->path());
  return paths;
}

inline Paths ParentsOf(const Jobs& jobs) {
  Paths parents;
  for (const Job* job : jobs) {
    const std::string_view parent = ParentOf(job->path());
    if (!parents.contains(parent)) parents.emplace(parent);
  }
  return parents;
}

}  // namespace metastore::internal::oxia
