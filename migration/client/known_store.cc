#include "migration/client/known_store.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/text.h"
#include "migration/control.h"

namespace metastore::internal {
namespace {

constexpr int kIdentityFormat = 1;

// An imported version can lie ahead of the counter that later writes draw from.
bool HasOneRevisionCounter(const Traits& traits) {
  return traits.ordered_revisions && !traits.imports_versions;
}

bool InOtherCluster(const StoreFacts& known, const StoreFacts& found) {
  return !known.cluster.empty() && !found.cluster.empty() && known.cluster != found.cluster;
}

bool HasIdentity(const StoreFacts& facts) { return facts.identity && !facts.identity->empty(); }

// Empty if the store has none, and this session cannot give it one.
Future<std::string> ReadOrCreateIdentity(std::shared_ptr<Session> session) {
  while (true) {
    const auto record = co_await retrying::Read(session, kIdentityPath);
    METASTORE_CO_CHECK(record);
    if (*record) co_return (*record)->value;
    if (session->first_revision() == 0) co_return std::string();

    const std::uint64_t high = session->loop().Random();
    const std::string id = fmt::format("{:016x}{:016x}", high, session->loop().Random());
    Write write = Write::Put(kIdentityPath,
                             Json::Object().Set("format", kIdentityFormat).Set("id", id).Dump());
    const auto created = co_await Swap(session, std::nullopt, write);
    if (created.ok()) co_return created->value;
    if (IsTransient(created.status())) co_return created.status();
    if (ErrorOf(created) != Error::kBadVersion) co_return std::string();
  }
}

}  // namespace

std::string EvidenceOfBreak(const StoreFacts& known, const StoreFacts& found) {
  if (InOtherCluster(known, found)) {
    return fmt::format("its cluster was {} and is now {}", Quote(known.cluster),
                       Quote(found.cluster));
  }
  if (found.revision != 0 && found.revision <= known.revision) {
    return fmt::format("its revision was {} and is now {}", known.revision, found.revision);
  }
  if (found.epoch < known.epoch) {
    return fmt::format("its epoch was {} and is now {}", known.epoch, found.epoch);
  }
  if (HasIdentity(known) && found.identity && found.identity != known.identity) {
    return fmt::format("it no longer has the {} that it had", kIdentityPath);
  }
  return "";
}

Future<StoreFacts> KnownStore::Inspect(std::shared_ptr<Session> session) const {
  StoreFacts found;
  found.cluster = session->cluster();
  if (session == session_.lock()) co_return found;
  if (HasOneRevisionCounter(session->traits())) found.revision = session->first_revision();
  const auto identity = co_await ReadOrCreateIdentity(session);
  if (IsTransient(identity.status())) co_return identity.status();
  if (identity.ok()) found.identity = *identity;
  co_return found;
}

void KnownStore::Compare(const std::shared_ptr<Session>& session, StoreFacts found) {
  const std::string evidence = EvidenceOfBreak(known_, found);
  // A session without a member record has no revision to compare. It can therefore see the raise
  // that follows a restore, and only the next session see the restore.
  const bool fell = found.revision != 0 && found.revision <= known_.revision;
  const bool raised = found.epoch > known_.epoch ||
                      (fell && found.epoch == known_.epoch && found.epoch > epoch_of_revision_);
  if (found.revision != 0 || !evidence.empty()) epoch_of_revision_ = found.epoch;
  // A snapshot that is restored into a new cluster brings its identity along.
  const bool related = HasIdentity(known_) && found.identity == known_.identity;
  if (!own_ && InOtherCluster(known_, found) && !related) own_ = known_;
  if (own_ && (found.cluster == own_->cluster || found.epoch > own_->epoch)) own_.reset();

  if (evidence.empty()) {
    found.revision = std::max(found.revision, known_.revision);
    if (!found.identity) found.identity = known_.identity;
  }
  known_ = std::move(found);
  session_ = session;
  if (evidence.empty()) return;
  const std::string named = fmt::format("at {}, {}", session->url().ToString(), evidence);
  // An operator may have raised the tokens before this client came back.
  if (raised) return core_->ReportBreak(named);
  core_->ReportRewind(named);
}

void KnownStore::Leave(const std::shared_ptr<Session>& session) {
  if (session != session_.lock() || !HasOneRevisionCounter(session->traits())) return;
  if (session->highest_revision() <= known_.revision) return;
  known_.revision = session->highest_revision();
  epoch_of_revision_ = known_.epoch;
}

absl::Status KnownStore::CheckWritable(const Url& url) const {
  if (!own_) return absl::OkStatus();
  return MakeError(
      Error::kCorrupt,
      fmt::format("{} now leads to the cluster {}, not {}, and that has other data; correct the "
                  "hosts, or if it is meant, run `metastore tokens raise --above {}` on it",
                  url.ToString(), Quote(known_.cluster), Quote(own_->cluster),
                  LastTokenOf(own_->epoch)));
}

}  // namespace metastore::internal
