// Text for people, in errors, logs and listings; and text from them.
#pragma once

#include <metastore/executor.h>

#include <charconv>
#include <cstdint>
#include <optional>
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
// `text` without the byte order mark that some editors put first.
std::string_view WithoutBom(std::string_view text);
// Removes `text` up to and including the first `separator`, or all of it. Returns what came before
// the separator, trimmed.
std::string_view TakeUntil(std::string_view& text, char separator);

// Nullopt unless all of `text` is one integer in range.
template <typename Number>
std::optional<Number> ParseNumber(std::string_view text, int base = 10) {
  Number number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number, base);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return number;
}

// Removes the first character of `text`, which must not be empty, and returns its code point.
// For a malformed one it removes one byte and returns -1.
std::int32_t TakeCodePoint(std::string_view& text);
bool IsUtf8(std::string_view text);

}  // namespace metastore::internal
