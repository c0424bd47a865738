#include "locks/queue_shares.h"

#include <fmt/core.h>
#include <xxhash.h>

#include <algorithm>
#include <sstream>

#include "core/path.h"

namespace metastore::internal {
namespace {

// Part of the stored format: every client must pick the same ledger for a path.
constexpr std::uint64_t kLedgers = 64;
constexpr int kLedgerFormat = 1;
constexpr std::size_t kMaxLedgerLines = 256;
constexpr std::int64_t kMaxDraws = std::int64_t{1} << 53;

std::uint64_t HashOfPath(std::string_view path) { return XXH3_64bits(path.data(), path.size()); }

}  // namespace

std::string LedgerPath(std::string_view path) {
  return fmt::format("{}/queues/{}", kPrivateRoot, HashOfPath(path) % kLedgers);
}

std::optional<Ledger> Ledger::Parse(std::string_view value) {
  std::istringstream words{std::string(value)};
  words.imbue(std::locale::classic());
  int format = 0;
  if (!(words >> format) || format != kLedgerFormat) return std::nullopt;
  Ledger ledger;
  for (Line line; words >> line.hash >> line.revision >> line.share.made >> line.share.draws;) {
    // A count that no store can have reached must not overflow a sum.
    if (line.share.draws >= 0 && line.share.draws < kMaxDraws) {
      ledger.lines_.push_back(line);
    }
  }
  return ledger;
}

std::string Ledger::ToString() const {
  std::string value = fmt::format("{}\n", kLedgerFormat);
  for (const Line& line : lines_) {
    value +=
        fmt::format("{} {} {:d} {}\n", line.hash, line.revision, line.share.made, line.share.draws);
  }
  return value;
}

Share Ledger::Take(std::string_view path, std::int64_t revision) {
  const auto line = std::ranges::find(lines_, HashOfPath(path), &Line::hash);
  if (line == lines_.end()) return {};
  const Share share = line->revision == revision ? line->share : Share();
  lines_.erase(line);
  return share;
}

void Ledger::Leave(std::string_view path, std::int64_t revision, Share share) {
  if (lines_.size() >= kMaxLedgerLines) lines_.erase(lines_.begin());
  lines_.push_back({HashOfPath(path), revision, share});
}

}  // namespace metastore::internal
