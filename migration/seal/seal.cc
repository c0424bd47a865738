// Decides whether a store may be sealed, and runs the passes.
#include "migration/seal/seal.h"

#include <fmt/core.h>

#include "core/path.h"
#include "migration/pulsar/layout.h"
#include "migration/seal/sealer.h"

namespace metastore::internal {
namespace seal {
namespace {

// Each pass seals the parents of whatever the one before has missed.
constexpr int kMostPasses = 20;

absl::Status Refusal(const Session& store, std::string_view cause) {
  return MakeError(Error::kMigrationFailed,
                   fmt::format("cannot seal {}: {}", store.url().ToString(), cause));
}

// Its control records, if the store has moved and is not coming back into service.
Future<Control> ReadMoved(std::shared_ptr<Session> store) {
  auto control = co_await ReadControl(store);
  METASTORE_CO_CHECK(control);
  const Flag& flag = control->flag;
  if (flag.phase != MigrationPhase::kCompleted) {
    co_return Refusal(*store, fmt::format("it is in service, and its migration is {}; seal only "
                                          "the store that a move has left",
                                          Name(flag.phase)));
  }
  if (control->marker.state == Marker::State::kProposed) {
    co_return Refusal(*store, "a move back into it has begun; finish or abort that first");
  }
  if (flag.ours() && control->marker.epoch > flag.epoch) {
    co_return Refusal(*store, "it is in service again, after a move back into it");
  }
  co_return control;
}

// After the commit, the coordinator still writes to the store and compares its lists with the
// copies.
Future<Control> AwaitCoordinator(std::shared_ptr<Session> store) {
  const Time deadline = store->loop().Now() + kClaimPatience;
  while (true) {
    auto control = co_await ReadMoved(store);
    if (!control.ok() || !control->claim) co_return control;
    if (store->loop().Now() >= deadline) {
      co_return Refusal(*store,
                        "its coordinator is still at work; wait for `migrate start` to end");
    }
    (void)co_await Sleep(store->loop(), kClaimPoll);
  }
}

// Whether anyone else who must still write is at work.
Future<void> CheckIdle(std::shared_ptr<Session> store, bool pulsar) {
  if (!pulsar) co_return absl::OkStatus();
  const std::string path(pulsar::kBridgePath);
  const auto bridge = co_await retrying::Read(store, path);
  METASTORE_CO_CHECK(bridge);
  if (!*bridge) co_return absl::OkStatus();
  co_return Refusal(*store,
                    "`migrate bridge` is running, and must write here; give every broker "
                    "the new URL, and stop the bridge first");
}

enum class Enforcement { kEnforced, kIgnored, kUnknown };

// Tries to change a list that admits only the key, from a session without it. That is a write, so
// in an ensemble the leader decides.
Future<Enforcement> TryWithoutKey(const KeyHolder& holder, std::shared_ptr<Session> stranger) {
  const std::string path = kSealClaimPath;
  const auto list = co_await ReadList(holder.session(), path);
  METASTORE_CO_CHECK(list);
  std::vector<AccessChange> same;
  same.push_back({path, std::make_shared<AccessList>(*list)});
  const auto statuses = co_await retrying::Call(stranger, &Backend::SetAccessLists, same);
  if (!statuses.ok()) co_return Enforcement::kUnknown;
  if (statuses->front().ok()) co_return Enforcement::kIgnored;
  const bool denied = ErrorOf(statuses->front()) == Error::kPermissionDenied;
  co_return denied ? Enforcement::kEnforced : Enforcement::kUnknown;
}

// No list binds an administrator either. So if the operator's own session gets through, one with
// fewer credentials must tell: first without the login, and then without the certificate too.
Future<Enforcement> FindEnforcement(std::shared_ptr<Operator> op, const KeyHolder& holder) {
  auto found = co_await TryWithoutKey(holder, holder.plain());
  for (const bool certificate : {true, false}) {
    if (!found.ok() || *found == Enforcement::kEnforced) break;
    const auto strip = [certificate](Credentials& given) {
      Credentials fewer;
      fewer.tls = given.tls || !given.cert_file.empty();
      fewer.ca_file = given.ca_file;
      if (certificate) fewer.cert_file = given.cert_file;
      if (certificate) fewer.key_file = given.key_file;
      given = fewer;
    };
    auto dialing = op->DialAs(holder.plain()->url(), /*read_only=*/true, /*tries=*/1, strip);
    const auto stranger = co_await dialing;
    if (!stranger.ok()) co_return Enforcement::kUnknown;
    const SessionScope scope(*stranger);
    found = co_await TryWithoutKey(holder, *stranger);
  }
  co_return found;
}

// Takes back whatever has been sealed, and gives `refusal`.
Future<SealReport> GiveUp(const KeyHolder& holder, absl::Status refusal) {
  const auto undone = co_await Undo(holder);
  METASTORE_CO_CHECK(undone);
  co_return refusal;
}

Future<SealReport> RunPasses(const KeyHolder& holder) {
  const std::shared_ptr<Session>& store = holder.session();
  // A move back may have come and gone before there was a key for it to notice.
  const auto control = co_await ReadMoved(store);
  if (ErrorOf(control) == Error::kMigrationFailed) {
    co_return co_await GiveUp(holder, control.status());
  }
  METASTORE_CO_CHECK(control);
  const auto identity = co_await FindIdentity(store);
  METASTORE_CO_CHECK(identity);
  Sealer sealer(holder, *identity, *control);
  const absl::Status surveyed = co_await sealer.Survey();
  METASTORE_CO_CHECK(surveyed);

  // Once the control records are sealed, no move back can begin unnoticed.
  const std::string own_records(kPrivateRoot);
  auto changed = co_await sealer.Pass(own_records);
  METASTORE_CO_CHECK(changed);
  const auto still = co_await ReadMoved(store);
  if (ErrorOf(still) == Error::kMigrationFailed) co_return co_await GiveUp(holder, still.status());
  METASTORE_CO_CHECK(still);

  const std::string root = "/";
  for (int passes = 0; passes < kMostPasses; ++passes) {
    changed = co_await sealer.Pass(root);
    METASTORE_CO_CHECK(changed);
    if (!*changed) co_return sealer.report();
  }
  NoteFailure(sealer.report(), root,
              "new records keep appearing; stop their writer, and seal again");
  co_return sealer.report();
}

}  // namespace
}  // namespace seal

Future<bool> IsSealed(std::shared_ptr<Session> store) {
  if (!store->traits().access_lists) co_return false;
  std::set<std::string> paths;
  paths.emplace(seal::kKeyPath);
  const auto absent = co_await FindAbsent(store, paths);
  METASTORE_CO_CHECK(absent);
  co_return absent->empty();
}

Future<SealReport> SealStore(std::shared_ptr<Operator> op, Url url) {
  const auto plain = co_await op->Dial(url, /*read_only=*/true);
  METASTORE_CO_CHECK(plain);
  const SessionScope scope(*plain);
  if (!(*plain)->traits().access_lists) {
    co_return MakeError(
        Error::kUnsupported,
        fmt::format(
            "cannot seal {}: its records have no access lists; instead, stop the outsiders, "
            "or revoke their roles, tokens or access to its address or folder. Clients "
            "that it forwards must still be able to write below {}. `migrate retire` names "
            "what outsiders have written",
            url.ToString(), kPrivateRoot));
  }
  const auto control = co_await seal::AwaitCoordinator(*plain);
  METASTORE_CO_CHECK(control);
  const absl::Status idle = co_await seal::CheckIdle(*plain, control->pulsar);
  METASTORE_CO_CHECK(idle);

  seal::KeyHolder holder(op, *plain);
  const auto opened = co_await holder.Open(/*create=*/true);
  METASTORE_CO_CHECK(opened);
  const auto enforcement = co_await seal::FindEnforcement(op, holder);
  METASTORE_CO_CHECK(enforcement);
  if (*enforcement == seal::Enforcement::kIgnored) {
    const absl::Status refusal = MakeError(
        Error::kUnsupported,
        fmt::format("cannot seal {}: its servers ignore access lists; restart them without "
                    "skipACL, or stop the outsiders",
                    url.ToString()));
    const auto pages = co_await holder.Pages();
    // An earlier seal stays, since it will hold again once the servers are mended.
    if (!pages.ok() || !pages->empty()) co_return refusal;
    co_return co_await seal::GiveUp(holder, refusal);
  }

  auto report = co_await seal::RunPasses(holder);
  METASTORE_CO_CHECK(report);
  if (*enforcement == seal::Enforcement::kUnknown) {
    seal::NoteFailure(
        *report, "/",
        "cannot tell whether the servers enforce access lists, since none binds this "
        "login and they admit no client without one; try a write under another login");
  }
  if (control->pulsar) {
    report->notes.emplace_back(
        "`migrate bridge` cannot run on a sealed store, so brokers that have scalable topics need "
        "the new URL");
  }
  co_return report;
}

}  // namespace metastore::internal
