#include "migration/coordinator/copy_ledger.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/text.h"

namespace metastore::internal {
namespace {

constexpr std::size_t kBucketsAtOnce = 100;
constexpr int kMostUnansweredSaves = 10;

}  // namespace

absl::Status CannotCopy(const absl::Status& status, std::string_view path) {
  return Annotate(status, fmt::format("cannot write {} in the target", Quote(path)));
}

CopyLedger::Line* CopyLedger::Find(PathKey key) {
  const auto line = lines_.find(key);
  return line == lines_.end() ? nullptr : &line->second;
}

std::uint64_t CopyLedger::CountCopies() const {
  return std::count_if(lines_.begin(), lines_.end(), [](const auto& entry) {
    return entry.second.lineage.source_revision != 0 && entry.second.lineage.target_revision != 0;
  });
}

CopyLedger::Line& CopyLedger::Note(PathKey key, const Stat& source, std::int64_t target_revision) {
  const Lineage lineage{source.version.number(), source.ephemeral ? 0 : source.revision,
                        target_revision};
  Line& line = lines_[key];
  if (unsaved_ && line.lineage != lineage) unsaved_->insert(key);
  line.lineage = lineage;
  return line;
}

void CopyLedger::Forget(PathKey key) {
  if (lines_.erase(key) != 0 && unsaved_) unsaved_->insert(key);
}

LineageList CopyLedger::TakeUnsaved() {
  LineageList lineages;
  if (unsaved_) {
    for (const PathKey key : *unsaved_) {
      const Line* line = Find(key);
      lineages.emplace_back(key, line == nullptr ? Lineage() : line->lineage);
    }
  } else {
    lineages.reserve(lines_.size());
    for (const auto& [key, line] : lines_) lineages.emplace_back(key, line.lineage);
  }
  unsaved_.emplace();
  return lineages;
}

Future<void> CopyLedger::Save(std::shared_ptr<Session> target, std::optional<Guard> guard,
                              std::string attempt, ListPtr access_list, Checkpoint checkpoint) {
  std::vector<Write> writes = table_.AddLayer(TakeUnsaved(), attempt);
  for (int fruitless = 0; !writes.empty(); ++fruitless) {
    std::vector<Write> some;
    for (; !writes.empty() && some.size() < kBucketsAtOnce; writes.pop_back()) {
      some.push_back(std::move(writes.back()));
      some.back().guard = guard;
      some.back().access_list = access_list;
    }
    const auto outcomes = co_await retrying::CommitAll(target, some);
    METASTORE_CO_CHECK(outcomes);
    for (std::size_t i = 0; i < some.size(); ++i) {
      const absl::Status& status = (*outcomes)[i].status();
      if (status.ok()) {
        fruitless = 0;
      } else if (ErrorOf(status) == Error::kOutcomeUnknown && fruitless < kMostUnansweredSaves) {
        writes.push_back(std::move(some[i]));
      } else {
        co_return CannotCopy(status, some[i].path);
      }
    }
    const absl::Status go_on = checkpoint(Activity::kUnchanged, 0);
    METASTORE_CO_CHECK(go_on);
  }
  co_return absl::OkStatus();
}

}  // namespace metastore::internal
