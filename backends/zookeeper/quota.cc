#include "backends/zookeeper/quota.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "core/path.h"
#include "core/text.h"

namespace metastore::internal::zk {
namespace {

constexpr std::string_view kQuotasPath = "/zookeeper/quota";

// A figure of "count=5,bytes=-1=;byteHardLimit=-1;countHardLimit=10". -1 stands for none.
std::optional<std::uint64_t> FigureOf(std::string_view text, std::string_view name) {
  while (!text.empty()) {
    for (std::string_view fields = TakeUntil(text, ';'); !fields.empty();) {
      std::string_view field = TakeUntil(fields, ',');
      if (TakeUntil(field, '=') == name) return ParseNumber<std::uint64_t>(TakeUntil(field, '='));
    }
  }
  return std::nullopt;
}

bool Fits(std::uint64_t used, std::uint64_t more, std::optional<std::uint64_t> limit) {
  return !limit || more <= *limit - std::min(used, *limit);
}

std::string Usage(std::uint64_t used, std::optional<std::uint64_t> limit, std::string_view unit) {
  return fmt::format("{}{} {}", FormatCount(used), limit ? " of " + FormatCount(*limit) : "", unit);
}

}  // namespace

Quota Quota::Parse(std::string path, std::string_view limits, std::string_view usage) {
  return {.path = std::move(path),
          .records = FigureOf(usage, "count").value_or(0),
          .bytes = FigureOf(usage, "bytes").value_or(0),
          .max_records = FigureOf(limits, "countHardLimit"),
          .max_bytes = FigureOf(limits, "byteHardLimit")};
}

bool Quota::Admits(std::uint64_t more_records, std::uint64_t more_bytes) const {
  return Fits(records, more_records, max_records) && Fits(bytes, more_bytes, max_bytes);
}

std::string Quota::Describe() const {
  return fmt::format(
      "ZooKeeper's hard quota on {}, where {} and {} are in use; delete records, or raise it with "
      "setquota",
      Quote(path), Usage(records, max_records, "znodes"), Usage(bytes, max_bytes, "bytes"));
}

Future<std::optional<Quota>> FindQuota(Reader& reader, std::string path) {
  std::vector<std::string_view> places;
  std::vector<std::string> records;
  for (std::string_view place = path; place != "/"; place = ParentOf(place)) {
    places.push_back(place);
    records.push_back(fmt::format("{}{}/zookeeper_limits", kQuotasPath, place));
    records.push_back(fmt::format("{}{}/zookeeper_stats", kQuotasPath, place));
  }
  const auto nodes = co_await reader.Read(Query::kData, std::move(records), true);
  METASTORE_CO_CHECK(nodes);
  std::optional<Quota> nearest;
  for (std::size_t i = 0; i < places.size() && !nearest; ++i) {
    const Node& limits = (*nodes)[2 * i];
    if (limits.code != Code::kOk) continue;
    nearest = Quota::Parse(std::string(places[i]), limits.data, (*nodes)[2 * i + 1].data);
  }
  co_return nearest;
}

}  // namespace metastore::internal::zk
