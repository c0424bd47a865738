#include "core/ephemerals.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/path.h"
#include "core/retrying.h"
#include "core/text.h"

namespace metastore::internal {
namespace {

constexpr std::size_t kFirstAudit = 50'000;

std::size_t PathBytes(const Write& write) {
  return write.path.size() + (write.sequential ? 10 : 0);
}

}  // namespace

absl::Status EphemeralLedger::Reserve(const Write& write, const std::shared_ptr<Session>& session) {
  const Traits& traits = session->traits();
  const std::size_t count = paths_.size() + reserved_count_ + 1;
  const std::size_t bytes =
      bytes_ + reserved_bytes_ + PathBytes(write) + count * traits.ephemeral_overhead;
  const bool full = traits.max_ephemeral_bytes != 0 && bytes > traits.max_ephemeral_bytes &&
                    (write.sequential || !paths_.contains(write.path));
  // The ledger still counts records that other clients have deleted, until an audit (Collect) reads
  // the server and drops them. Audit well before the limit, so that they cause no refusal.
  const bool crowded = traits.max_ephemeral_bytes != 0 && bytes > traits.max_ephemeral_bytes / 2;
  const bool grown = count > 2 * count_after_audit_ && (crowded || count > kFirstAudit);
  if ((full || grown) && session->loop().Now() >= next_audit_) {
    next_audit_ = Time::max();
    // The audit runs in a later task, because the Dispatcher calls Reserve while it packs a batch.
    // Any request can find the local deadline passed and end the session, which would take the
    // route and the packed calls away from under the Dispatcher.
    session->loop().Post([self = shared_from_this(), session] {
      self->Collect(session).OnReady([self, session](const auto& /*owned*/) {
        self->next_audit_ = session->loop().Now() + std::chrono::seconds(1);
      });
    });
  }
  if (full) {
    return MakeError(Error::kOverloaded,
                     fmt::format("cannot create {}: one session's ephemeral paths may add up to {} "
                                 "bytes on this store; use shorter paths, or another Store",
                                 Quote(write.path), FormatCount(traits.max_ephemeral_bytes)));
  }
  ++reserved_count_;
  reserved_bytes_ += PathBytes(write);
  return absl::OkStatus();
}

void EphemeralLedger::RecordOutcome(const Write& write, const Result<Written>& outcome) {
  if (write.remove && outcome.ok()) Remove(write.path);
  if (!write.ephemeral) return;
  --reserved_count_;
  reserved_bytes_ -= PathBytes(write);
  if (outcome.ok()) return Add(outcome->path);
  if (ErrorOf(outcome) != Error::kOutcomeUnknown) return;
  if (!write.sequential) return Add(write.path);
  unsettled_parents_[std::string(ParentOf(write.path))] = ++tick_;
}

void EphemeralLedger::Add(const std::string& path) {
  if (paths_.insert_or_assign(path, ++tick_).second) bytes_ += path.size();
}

void EphemeralLedger::Remove(const std::string& path) {
  bytes_ -= paths_.erase(path) * path.size();
}

Future<std::vector<Entry>> EphemeralLedger::Collect(std::shared_ptr<Session> session) {
  const auto self = shared_from_this();
  const std::uint64_t started = tick_;
  std::vector<std::string> paths;
  paths.reserve(paths_.size());
  for (const auto& [path, tick] : paths_) paths.push_back(path);
  const auto parents = unsettled_parents_;
  for (const auto& [parent, tick] : parents) {
    const auto names = co_await retrying::List(session, parent);
    METASTORE_CO_CHECK(names);
    for (const std::string& name : *names) paths.push_back(JoinPath(parent, name));
  }
  std::sort(paths.begin(), paths.end());
  paths.erase(std::unique(paths.begin(), paths.end()), paths.end());

  auto records = co_await retrying::ReadAll(session, paths);
  METASTORE_CO_CHECK(records);
  std::vector<Entry> owned;
  for (std::size_t i = 0; i < paths.size(); ++i) {
    std::optional<Record>& record = (*records)[i];
    if (record && record->stat.in_this_session) {
      if (!paths_.contains(paths[i])) Add(paths[i]);
      owned.push_back(Entry{std::move(paths[i]), *std::move(record)});
    } else if (const auto known = paths_.find(paths[i]);
               known != paths_.end() && known->second <= started) {
      Remove(paths[i]);
    }
  }
  std::erase_if(unsettled_parents_, [&](const auto& parent) { return parent.second <= started; });
  count_after_audit_ = paths_.size();
  co_return owned;
}

}  // namespace metastore::internal
