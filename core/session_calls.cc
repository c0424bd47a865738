// A session's reads and writes.
#include <algorithm>

#include "core/path.h"
#include "core/session.h"

namespace metastore::internal {
namespace {

absl::Status Miscounted() {
  return MakeError(Error::kInternal, "the backend answered a batch with the wrong count");
}

std::int64_t RevisionOf(const Written& written) { return written.stat.revision; }

std::int64_t RevisionOf(const std::vector<Written>& results) {
  std::int64_t highest = 0;
  for (const Written& written : results) highest = std::max(highest, RevisionOf(written));
  return highest;
}

}  // namespace

Future<Session::Readings> Session::Get(std::vector<std::string> paths, bool fresh) {
  const auto self = shared_from_this();
  if (!CheckAlive()) co_return Lost();
  const std::size_t count = paths.size();
  auto readings = co_await backend_->Get(std::move(paths), fresh);
  EndIfLost(readings.status());
  if (!CheckAlive()) co_return Lost();
  METASTORE_CO_CHECK(readings);
  if (readings->size() != count) co_return Miscounted();
  for (const auto& found : *readings) {
    if (!found.ok() || !*found) continue;
    highest_revision_ = std::max(highest_revision_, (*found)->stat.revision);
  }
  co_return readings;
}

Future<std::vector<std::string>> Session::Children(std::string path, bool fresh) {
  const bool root = path == "/";
  auto names = co_await Call(&Backend::Children, std::move(path), fresh);
  METASTORE_CO_CHECK(names);
  if (root) std::erase(*names, NameOf(kPrivateRoot));
  std::sort(names->begin(), names->end());
  co_return names;
}

// For a batch of `count` writes or transactions.
template <typename T>
Future<T> Session::AwaitOutcomes(Future<T> sent, std::size_t count) {
  const auto self = shared_from_this();
  auto outcomes = co_await sent;
  // A server without guards (Oxia) may apply an unfenced write of a session that has ended.
  // Past the local deadline a migration may have gone on without this client, so even a success
  // may be for a write that landed after the final copy.
  if (!CheckAlive() && !traits().guarded_writes) {
    co_return MakeError(Error::kOutcomeUnknown, MessageOf(Lost()));
  }
  absl::Status lost = outcomes.status();
  if (outcomes.ok()) {
    if (outcomes->size() != count) co_return Miscounted();
    for (const auto& outcome : *outcomes) {
      if (outcome.ok()) highest_revision_ = std::max(highest_revision_, RevisionOf(*outcome));
      if (ErrorOf(outcome) == Error::kSessionLost) lost = outcome.status();
    }
  }
  // If the reply says that the session is lost, end it only after the caller has seen the outcomes.
  // Ending it now would give the whole batch kOutcomeUnknown, even writes that were surely refused.
  if (!lost.ok())
    loop().PostAt(loop().Now() + Duration(1), [self, lost] { self->EndIfLost(lost); });
  co_return outcomes;
}

Future<Session::Outcomes> Session::Apply(std::vector<Write> writes) {
  const auto self = shared_from_this();
  if (!CheckAlive()) return Future<Outcomes>::Ready(Lost());
  const std::size_t count = writes.size();
  return AwaitOutcomes(backend_->Apply(std::move(writes)), count);
}

Future<Session::Outcomes> Session::ApplyInPlace(std::vector<const Write*> writes) {
  const auto self = shared_from_this();
  if (!CheckAlive()) return Future<Outcomes>::Ready(Lost());
  const std::size_t count = writes.size();
  return AwaitOutcomes(backend_->ApplyInPlace(std::move(writes)), count);
}

Future<Session::CommitOutcomes> Session::Commit(std::vector<WriteSet> sets) {
  const auto self = shared_from_this();
  if (!CheckAlive()) return Future<CommitOutcomes>::Ready(Lost());
  const std::size_t count = sets.size();
  return AwaitOutcomes(backend_->Commit(std::move(sets)), count);
}

}  // namespace metastore::internal
