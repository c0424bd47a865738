// Text for people: in errors, logs and listings.
#pragma once

#include <metastore/executor.h>

#include <cstdint>
#include <string>
#include <string_view>

namespace metastore::internal {

// `text` with control characters and bytes that are not UTF-8 written as \xNN.
std::string Printable(std::string_view text);
// Printable, in quotes, and cut short if it is long.
std::string Quote(std::string_view text);
// "500ms", "1.5s".
std::string FormatDuration(Duration duration);
// "1,204".
std::string FormatCount(std::uint64_t count);

std::string_view Trim(std::string_view text);
std::string ToLower(std::string_view text);

// Removes the first character of `text`, which must not be empty, and returns its code point.
// For a malformed one it removes one byte and returns -1.
std::int32_t TakeCodePoint(std::string_view& text);
bool IsUtf8(std::string_view text);

}  // namespace metastore::internal
