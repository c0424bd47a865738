// Long lists of numbers that a store keeps for a move back into it. docs/formats.md has the layout.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "migration/acls/rights.h"

namespace metastore::internal {

inline constexpr const char* kWayBackPath = "/.metastore/way-back";

using Words = std::vector<std::uint64_t>;

std::string SerializePage(std::span<const std::uint64_t> words);
// Nothing if the page is damaged, or of a later release.
std::optional<Words> ParsePage(std::string_view bytes);

// Adds `words` to the list called `name`. Pairs of words stay together, but pages have no order.
// `access_list` may be null.
Future<void> SavePages(std::shared_ptr<Session> store, std::string name, Words words,
                       std::optional<Guard> guard, ListPtr access_list);

// kCorrupt for a page that this release cannot read.
Future<Words> LoadPages(std::shared_ptr<Session> store, std::string name);

// Deletes the pages whose names `doomed` picks.
Future<void> DeletePages(std::shared_ptr<Session> store,
                         std::function<bool(const std::string&)> doomed,
                         std::optional<Guard> guard);

}  // namespace metastore::internal
