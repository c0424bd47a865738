// What the checks of `metastore doctor` share, in the backends and above them.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "core/text.h"

namespace metastore::internal {

// A quota or a counter is worth a finding once four fifths of it are used.
inline bool IsNearEnd(std::uint64_t used, std::uint64_t limit) { return used >= limit - limit / 5; }

using Release = std::array<int, 3>;

// {3, 6, 0} for "3.6.0-rc.1". A part that is missing counts as 0.
inline Release ParseRelease(std::string_view text) {
  text = text.substr(0, text.find_first_not_of("0123456789."));
  Release release = {};
  for (int& part : release) part = ParseNumber<int>(TakeUntil(text, '.')).value_or(0);
  return release;
}

}  // namespace metastore::internal
