#include "migration/coordinator/ephemeral_tally.h"

namespace metastore::internal {

void EphemeralTally::Note(const std::string& path, const Stat& original, const Stat* copy) {
  originals_[path] = {original.revision, original.session,
                      copy != nullptr ? std::optional(copy->session) : std::nullopt};
}

std::vector<std::string> EphemeralTally::paths() const {
  std::vector<std::string> paths;
  paths.reserve(originals_.size());
  for (const auto& [path, original] : originals_) paths.push_back(path);
  return paths;
}

bool EphemeralTally::Knows(const std::string& path, const Stat& original) const {
  const auto known = originals_.find(path);
  return known != originals_.end() && known->second.revision == original.revision;
}

void EphemeralTally::CheckOwnersAgainst(const std::vector<Member>& guests) {
  guests_ = Guests();
  for (const Member& guest : guests) {
    guests_->stands_for[guest.session] = guest.guest_of;
    if (guest.guest_of) guests_->named.insert(*guest.guest_of);
  }
}

bool EphemeralTally::IsCopied(const Original& original) const {
  if (!original.copied_by || !guests_) return original.copied_by.has_value();
  const auto guest = guests_->stands_for.find(*original.copied_by);
  if (guest == guests_->stands_for.end()) return false;
  // One that does not say is of release 0.1.0, and has made all its copies in the pause.
  return guest->second ? *guest->second == original.owner
                       : !guests_->named.contains(original.owner);
}

std::vector<std::string> EphemeralTally::Uncopied() const {
  std::vector<std::string> paths;
  for (const auto& [path, original] : originals_) {
    if (!IsCopied(original)) paths.push_back(path);
  }
  return paths;
}

}  // namespace metastore::internal
