#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "migration/acls/rights.h"
#include "migration/selection.h"

namespace metastore::internal {

// Gives the copies of a move the access lists of their originals, where both stores have lists.
//
// A copy never has a wider list than its original, so the coordinator must have every right under
// each list. No watcher hears of a change to a list, so a list is read whenever its record is.
//
// It belongs to the loop, and must outlive each call.
class ListCopier {
 public:
  using Records = std::vector<std::optional<Record>>;
  using ObstacleHandler = std::function<void(const std::string& path, const Obstacle&)>;

  ListCopier(std::shared_ptr<Session> source, std::shared_ptr<Session> target)
      : source_(std::move(source)), target_(std::move(target)) {}

  // Closes the target's own records as the source's are closed, if they are open to all. A client
  // that lacks its login for the target then says so when it tries that store.
  Future<void> CopyOwnList();

  // Tells `handler` of each of the source's `paths` whose list cannot be copied.
  Future<void> Vet(std::vector<std::string> paths, ObstacleHandler handler);

  struct Alignment {
    // To create the copy with.
    ListPtr list;
    // The list would show the copy's outdated value to new readers, so it is not set until that
    // value has been blanked.
    bool blank_first = false;
  };

  // Call between reading `paths` in both stores and writing them. It mends the lists of the copies
  // that exist, and gives the list to create each of the others with. An original that has gone
  // since it was read is taken out of `sources`, as no one can tell who was meant to see its value.
  Future<std::vector<Alignment>> Align(const std::vector<std::string>* paths, Records* sources,
                                       const Records* targets);
  // Call before the root's value is copied. It leaves the target's list if the source's is open.
  Future<void> AlignRoot();
  // An error unless the copy of each of `paths` has its original's list, where both exist.
  Future<void> Compare(std::vector<std::string> paths);

 private:
  Future<void> KnowIdentity();
  std::optional<Obstacle> ObstacleOf(const Result<AccessList>& list) const;
  Future<void> Mend(std::vector<AccessChange> wanted);

  const std::shared_ptr<Session> source_;
  const std::shared_ptr<Session> target_;
  // The coordinator's, in the target.
  std::optional<Identity> identity_;
};

}  // namespace metastore::internal
