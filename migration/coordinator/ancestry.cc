#include "migration/coordinator/ancestry.h"

#include <fmt/core.h>

#include <set>
#include <utility>

#include "core/path.h"
#include "migration/coordinator/pages.h"
#include "migration/coordinator/recovery.h"

namespace metastore::internal {
namespace {

// An account of up to this size takes about as much room as a move's other records.
constexpr std::uint64_t kSmallAccountBytes = 32'000;

// A store is often left because it is nearly full, and others may go on using it. An etcd that
// passes its quota refuses everyone's writes until an operator clears the alarm. So the account may
// take only half of the room that is left.
Future<void> CheckRoomForAccount(std::shared_ptr<Session> store, std::uint64_t bytes) {
  if (bytes <= kSmallAccountBytes) co_return absl::OkStatus();
  const std::uint64_t pages = bytes / kSmallAccountBytes + 1;
  const absl::Status room = co_await store->Call(&Backend::CheckRoom, 2 * pages, 2 * bytes);
  co_return ErrorOf(room) == Error::kOverloaded ? room : absl::OkStatus();
}

// The attempts that are known to have brought `store` its data. Release 0.1.0 keeps no history, so
// the table of versions may be the only witness.
Future<std::set<std::string>> MovesInto(std::shared_ptr<Session> store, Control control) {
  const auto last = co_await LastMoveInto(store);
  METASTORE_CO_CHECK(last);
  const std::vector<std::string>& earlier = control.flag.history.moves;
  std::set<std::string> moves(earlier.begin(), earlier.end());
  if (control.marker.state != Marker::State::kActive) co_return moves;
  if (last->empty()) co_return std::set<std::string>();
  moves.insert(*last);
  moves.erase("");
  co_return moves;
}

absl::Status Unrelated(const Flag& flag) {
  return Failed(
      fmt::format("the target has moved to {}, and the source's data has not come from that move, "
                  "or has been wiped and restored since. So --replace could destroy another "
                  "store's; choose an empty chroot, prefix or namespace, or see \"If the new store "
                  "is lost\" in the runbook",
                  flag.target));
}

absl::Status WipedSince() {
  return Failed(
      "the target forwards to the source, but the source has been wiped or replaced since that "
      "move, and a restored dump does not tell where its data came from. So --replace could "
      "destroy the last copy. Once the source has all your data, move to an empty chroot, prefix "
      "or namespace. To get the old URL back instead, stop the clients that were opened by it, "
      "undo its seal, delete its root and /.metastore with that store's own tools, and run "
      "`migrate start` without --replace");
}

}  // namespace

Future<std::string> LastMoveInto(std::shared_ptr<Session> store) {
  const std::string path = JoinPath(kVersionsPath, "index");
  const auto index = co_await retrying::Read(store, path);
  METASTORE_CO_CHECK(index);
  if (!*index) co_return std::string();
  const Json json = Json::Parse((*index)->value).value_or(Json());
  co_return json["attempt"].AsString().value_or("");
}

Future<CopiedRecords> ReadCopiedRecords(std::shared_ptr<Session> next, Control control) {
  const Marker marker = MarkerFor(control.flag, Url(), control.marker.epoch);
  const auto table = std::make_shared<VersionTable>(next, marker);
  auto copied = co_await table->LoadAll();
  if (ErrorOf(copied) == Error::kNotFound) co_return CopiedRecords();
  METASTORE_CO_CHECK(copied);
  co_return CopiedRecords(*std::move(copied));
}

Future<void> SaveCopiedRecords(std::shared_ptr<Session> next, std::shared_ptr<Session> store,
                               Control control) {
  const auto copied = co_await ReadCopiedRecords(next, control);
  if (!copied.ok() || !*copied) co_return copied.status();
  Words words;
  for (const auto& [key, lineage] : **copied) {
    if (lineage.source_revision == 0) continue;
    words.push_back(key);
    words.push_back(lineage.source_revision);
  }
  const absl::Status room = co_await CheckRoomForAccount(store, words.size() * sizeof(words[0]));
  METASTORE_CO_CHECK(room);
  const std::string name = control.flag.attempt + "-moved";
  Future<void> saving = SavePages(store, name, std::move(words), std::nullopt, nullptr);
  const absl::Status saved = co_await saving;
  if (saved.ok()) co_return saved;
  // A part would fill the store further, and make the other records look like outsiders'.
  const std::function<bool(const std::string&)> of_account = [&name](const std::string& page) {
    return page.starts_with(name);
  };
  (void)co_await DeletePages(store, of_account, std::nullopt);
  co_return saved;
}

Future<CopiedRecords> ReadSavedRecords(std::shared_ptr<Session> store, std::string attempt) {
  const std::string name = attempt + "-moved";
  const auto words = co_await LoadPages(store, name);
  METASTORE_CO_CHECK(words);
  CopiedRecords copied;
  if (!words->empty()) copied.emplace();
  for (std::size_t i = 0; i + 1 < words->size(); i += 2) {
    (*copied)[(*words)[i]].source_revision = static_cast<std::int64_t>((*words)[i + 1]);
  }
  co_return copied;
}

Future<void> SaveCopiedRoot(std::shared_ptr<Session> next, std::shared_ptr<Session> store,
                            std::string attempt) {
  const std::string root = "/";
  const auto original = co_await retrying::Read(store, root);
  if (!original.ok() || !*original || (*original)->value.empty()) co_return original.status();
  const auto copy = co_await retrying::Read(next, root);
  if (!copy.ok() || !*copy || (*copy)->value != (*original)->value) co_return copy.status();
  const Words revision(1, (*original)->stat.revision);
  Future<void> saving = SavePages(store, attempt + "-root", revision, std::nullopt, nullptr);
  co_return co_await saving;
}

Future<std::optional<Version>> FindCopiedRoot(std::shared_ptr<Session> store, std::string attempt) {
  const std::string name = attempt + "-root";
  const auto revisions = co_await LoadPages(store, name);
  METASTORE_CO_CHECK(revisions);
  std::optional<Version> version;
  if (revisions->empty()) co_return version;
  const std::string root = "/";
  const auto record = co_await retrying::Read(store, root);
  if (record.ok() && *record && std::cmp_equal((*record)->stat.revision, revisions->front())) {
    version = (*record)->stat.version;
  }
  co_return version;
}

// It follows the forwards for as long as each store confirms the move into it. A store on the way
// may have been shut down or used again, and then the source's own history must tell.
Future<CopiedRecords> ProveAncestor(std::shared_ptr<Operator> op, std::shared_ptr<Session> source,
                                    Control live, Control old) {
  if (old.flag.phase != MigrationPhase::kCompleted) {
    co_return Failed(
        "the target does not forward, so it is no store that the source has come from; "
        "--replace is only for those, and without it the target must be empty");
  }
  const auto known = co_await MovesInto(source, live);
  METASTORE_CO_CHECK(known);
  bool proved = known->contains(old.flag.attempt);
  if (proved && live.marker.attempt == old.flag.attempt &&
      old.flag.target == source->url().ToString()) {
    co_return co_await ReadCopiedRecords(source, old);
  }

  Result<CopiedRecords> copied = CopiedRecords();
  std::set<std::string> followed;
  for (Flag flag = old.flag; followed.insert(flag.attempt).second;) {
    const absl::StatusOr<Url> url = Url::Parse(flag.target);
    if (!url.ok()) break;
    const auto next = co_await op->Dial(*url, /*read_only=*/true, /*tries=*/2);
    if (!next.ok()) break;
    const SessionScope scope(*next);
    const auto control = co_await ReadControl(*next);
    if (!control.ok()) break;
    const auto moves = co_await MovesInto(*next, *control);
    if (!moves.ok()) break;
    const bool is_source = control->claim && control->claim->value == live.claim->value;
    if (!moves->contains(flag.attempt)) {
      if (is_source && !proved) co_return WipedSince();
      break;
    }
    if (followed.size() == 1) copied = co_await ReadCopiedRecords(*next, old);
    METASTORE_CO_CHECK(copied);
    if (is_source) co_return copied;
    if (control->flag.phase != MigrationPhase::kCompleted) {
      if (!proved) break;
      // The source is a clone, such as a server's backup that was started elsewhere.
      co_return Failed(fmt::format(
          "the target forwards to {}, which is in service and is not the source; run this there",
          flag.target));
    }
    flag = control->flag;
    proved = proved || known->contains(flag.attempt);
  }
  if (!proved) co_return Unrelated(old.flag);
  // The source may be the next store, under a name that no longer leads to it.
  if (!*copied) copied = co_await ReadCopiedRecords(source, old);
  co_return copied;
}

}  // namespace metastore::internal
