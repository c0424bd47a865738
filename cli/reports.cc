#include "cli/reports.h"

#include <fmt/chrono.h>
#include <fmt/core.h>

#include <algorithm>

#include "core/path.h"
#include "core/text.h"

namespace metastore::cli {

std::string FormatTime(std::chrono::system_clock::time_point time) {
  const auto second = std::chrono::floor<std::chrono::seconds>(time);
  const auto rest = std::chrono::floor<std::chrono::milliseconds>(time - second);
  return fmt::format("{:%FT%T}.{:03}Z", fmt::gmtime(second.time_since_epoch().count()),
                     rest.count());
}

Json& SetOwner(Json& object, SessionId session, const internal::Clients& clients) {
  if (session == 0) return object;
  object.Set("owner", fmt::format("{:016x}", session));
  const auto client = clients.find(session);
  if (client == clients.end()) return object;
  const Json& member = client->second.fields;
  if (const auto host = member["host"].AsString()) object.Set("host", *host);
  if (const auto pid = member["pid"].AsInteger()) object.Set("pid", *pid);
  if (const auto name = member["name"].AsString()) object.Set("client", *name);
  return object;
}

absl::Status ReportUnreadable(Json& object, const std::vector<std::string>& unreadable) {
  if (unreadable.empty()) return absl::OkStatus();
  object.Set("unreadable", Json::Array(unreadable));
  for (const std::string& path : unreadable) Complain("no permission to read " + path);
  return MakeError(Error::kPermissionDenied,
                   fmt::format("left out what this login may not read ({}), with all below it; "
                               "give --credentials",
                               internal::FormatCount(unreadable.size())));
}

std::string Rebase(std::string_view path, std::string_view from, std::string_view to) {
  if (path == from) return std::string(to);
  return internal::JoinPath(to, path.substr(internal::JoinPath(from, "").size()));
}

std::vector<std::vector<std::string>> ByDepth(const internal::RecordTree& tree) {
  std::vector<std::vector<std::string>> levels;
  for (const auto& [path, node] : tree) {
    const std::size_t depth = path == "/" ? 0 : std::ranges::count(path, '/');
    levels.resize(std::max(levels.size(), depth + 1));
    levels[depth].push_back(path);
  }
  return levels;
}

}  // namespace metastore::cli
