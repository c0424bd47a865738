// What the commands that walk a tree share in their output.
#pragma once

#include <chrono>
#include <string>
#include <vector>

#include "admin/holders.h"
#include "cli/context.h"

namespace metastore::cli {

// Such as "2026-01-31T12:00:00.250Z".
std::string FormatTime(std::chrono::system_clock::time_point time);

// Sets `owner` to the session, and `host`, `pid` and `client` where its member record has them.
Json& SetOwner(Json& object, SessionId session, const internal::Clients& clients);

// Names each of `unreadable` on standard error, and under that key in `object`. Gives the error for
// Context::Conclude, or OK if there are none.
absl::Status ReportUnreadable(Json& object, const std::vector<std::string>& unreadable);

// The path that has the same place below `to` as `path` has below `from`.
std::string Rebase(std::string_view path, std::string_view from, std::string_view to);

// The paths of `tree`, with one list for each depth, from the top down.
std::vector<std::vector<std::string>> ByDepth(const internal::RecordTree& tree);

}  // namespace metastore::cli
