#include "backends/oxia/index_key.h"

#include <absl/strings/ascii.h>
#include <fmt/core.h>

#include "core/text.h"

namespace metastore::internal::oxia {

std::string IndexBound(std::string_view index, std::string_view key) {
  return fmt::format("{}{}/{}", kIndexPrefix, index, key);
}

std::string FormatIndexKey(std::string_view index, std::string_view key, std::string_view record) {
  constexpr std::string_view kUnescaped = "-_.~$&+:=@";
  std::string text = IndexBound(index, key) + kIndexSeparator;
  for (const char c : record) {
    if (absl::ascii_isalnum(c) || kUnescaped.find(c) != std::string_view::npos) {
      text += c;
    } else {
      text += fmt::format("%{:02X}", static_cast<unsigned char>(c));
    }
  }
  return text;
}

std::optional<IndexKey> ParseIndexKey(std::string_view text) {
  if (!text.starts_with(kIndexPrefix)) return std::nullopt;
  text.remove_prefix(kIndexPrefix.size());
  const std::size_t slash = text.find('/');
  const std::size_t separator = text.rfind(kIndexSeparator);
  if (separator == std::string_view::npos || slash > separator) return std::nullopt;

  IndexKey parsed;
  parsed.index = text.substr(0, slash);
  parsed.key = text.substr(slash + 1, separator - slash - 1);
  for (std::size_t i = separator + 1; i < text.size(); ++i) {
    const auto byte =
        text[i] == '%' ? ParseNumber<unsigned char>(text.substr(i + 1, 2), 16) : std::nullopt;
    parsed.record += byte ? static_cast<char>(*byte) : text[i];
    if (byte) i += 2;
  }
  return parsed;
}

}  // namespace metastore::internal::oxia
