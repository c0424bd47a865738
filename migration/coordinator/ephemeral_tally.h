// Which of the source's ephemeral records have been copied by their owners.
#pragma once

#include <metastore/record.h>

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "migration/control.h"

namespace metastore::internal {

class EphemeralTally {
 public:
  // `copy` is the target's ephemeral record of the same path and value, if there is one.
  void Note(const std::string& path, const Stat& original, const Stat* copy);
  void Forget(const std::string& path) { originals_.erase(path); }

  std::size_t size() const { return originals_.size(); }
  std::vector<std::string> paths() const;
  // Whether this very write of the record has been noted.
  bool Knows(const std::string& path, const Stat& original) const;

  // A copy that was made before the pause may be that of an earlier record, with the same value and
  // another owner. So from this call on, a copy counts only if its session is among `guests`, the
  // target's members, and stands for the original's session as far as Member::guest_of tells.
  void CheckOwnersAgainst(const std::vector<Member>& guests);

  // Sorted.
  std::vector<std::string> Uncopied() const;

 private:
  struct Original {
    std::int64_t revision = 0;
    SessionId owner = 0;
    std::optional<SessionId> copied_by;
  };
  struct Guests {
    // For each session of the target, the source's session that it stands for, if it says.
    std::map<SessionId, std::optional<SessionId>> stands_for;
    // The source's sessions that are so named.
    std::set<SessionId> named;
  };

  bool IsCopied(const Original& original) const;

  std::map<std::string, Original> originals_;
  std::optional<Guests> guests_;
};

}  // namespace metastore::internal
