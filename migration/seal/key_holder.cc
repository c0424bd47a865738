#include "migration/seal/key_holder.h"

#include <fmt/core.h>

#include <algorithm>
#include <random>

#include "core/credentials.h"
#include "core/path.h"
#include "core/text.h"
#include "migration/seal/seal.h"

namespace metastore::internal::seal {
namespace {

constexpr std::size_t kMostFailures = 1000;
constexpr int kMostKeys = 10;
constexpr std::string_view kKeyName = "metastore-seal:";

// The loop's own numbers are predictable.
std::string NewLogin() {
  std::random_device source("/dev/urandom");
  std::string login(kKeyName);
  for (int words = 0; words < 4; ++words) login += fmt::format("{:08x}", source());
  return login;
}

// Who may read the key of an operator that has these logins beside it. A whole fleet may share one
// certificate, so that counts only if there is no other login.
AccessList ReadersFor(AccessList logins) {
  const auto is_certificate = [](const AccessEntry& login) { return login.scheme == "x509"; };
  if (!std::ranges::all_of(logins, is_certificate)) std::erase_if(logins, is_certificate);
  if (logins.empty()) logins = *OpenList();
  for (AccessEntry& login : logins) login.permissions = AccessEntry::kRead;
  return logins;
}

}  // namespace

void NoteFailure(SealReport& report, std::string_view path, std::string_view why) {
  if (report.failures.size() == kMostFailures) return;
  report.failures.push_back(fmt::format("{}: {}", Printable(path.substr(0, kMaxPathBytes)), why));
}

KeyHolder::KeyHolder(std::shared_ptr<Operator> op, std::shared_ptr<Session> plain)
    : op_(std::move(op)),
      plain_(std::move(plain)),
      stopping_(op_->stops().Add([this](const std::string& reason) {
        if (session_) session_->End(SessionCause::kNetwork, reason);
      })) {}

KeyHolder::~KeyHolder() {
  if (session_) session_->Close().Detach();
}

Future<bool> KeyHolder::Open(bool create) {
  for (int tries = 0; tries < kMostKeys; ++tries) {
    const auto stored = co_await ReadKey(plain_);
    METASTORE_CO_CHECK(stored);
    if (!*stored && !create) co_return false;
    if (*stored) {
      key_ = **stored;
    } else {
      key_.login = NewLogin();
    }
    absl::Status status = co_await LogIn();
    if (status.ok() && !*stored) status = co_await MakeKey();
    if (!status.ok() && !*stored) {
      // Another operator may have just made a key.
      const auto overtaken = co_await IsSealed(plain_);
      if (overtaken.value_or(false) || ErrorOf(status) == Error::kBadVersion) continue;
    }
    METASTORE_CO_CHECK(status);
    const auto claimed = co_await Claim();
    if (!claimed.ok() || *claimed) co_return claimed;
  }
  co_return MakeError(Error::kMigrationFailed, "others keep sealing and unsealing the store");
}

Future<std::optional<Key>> KeyHolder::ReadKey(std::shared_ptr<Session> reader) const {
  const std::string path = kKeyPath;
  const auto record = co_await retrying::Read(reader, path);
  if (ErrorOf(record) == Error::kPermissionDenied) {
    co_return MakeError(Error::kPermissionDenied,
                        fmt::format("{} was sealed under another login; use that one, or an "
                                    "administrator's whom no access list binds",
                                    plain_->url().ToString()));
  }
  METASTORE_CO_CHECK(record);
  if (!*record) co_return std::optional<Key>();
  const absl::StatusOr<Key> key = Key::Parse((*record)->value);
  if (!key.ok()) co_return Annotate(key.status(), "cannot read " + path);
  co_return std::optional<Key>(*key);
}

Future<void> KeyHolder::LogIn() {
  if (session_) std::exchange(session_, nullptr)->Close().Detach();
  const std::string token = std::string(kExtraLoginPrefix) + key_.login;
  auto dialing = op_->DialAs(plain_->url(), /*read_only=*/false, /*tries=*/0,
                             [token](Credentials& credentials) { credentials.token = token; });
  const auto opened = co_await dialing;
  if (!opened.ok())
    co_return Annotate(opened.status(), "cannot log in with the seal's own password");
  session_ = *opened;
  co_return absl::OkStatus();
}

Future<void> KeyHolder::MakeKey() {
  auto identity = co_await FindIdentity(session_);
  if (!identity.ok()) co_return Annotate(identity.status(), "cannot write the seal's records");
  AccessList& logins = identity->logins;
  const auto own = std::ranges::find_if(
      logins, [](const AccessEntry& login) { return login.id.starts_with(kKeyName); });
  if (own == logins.end()) {
    co_return MakeError(Error::kUnsupported, "the store does not know logins by their passwords");
  }
  key_.holder = *own;
  key_.holder.permissions = 0;
  logins.erase(own);
  Write put = Write::Put(kKeyPath, key_.Serialize());
  put.access_list = ListWith(ReadersFor(logins));
  const auto written = co_await Swap(session_, std::nullopt, put);
  co_return written.status();
}

Future<bool> KeyHolder::Claim() {
  Write claim = Write::Put(kSealClaimPath, Json::Object().Set("format", 1).Dump());
  claim.ephemeral = true;
  // The next operator may have another key.
  claim.access_list = ListWith(ReadersFor(AccessList()));
  const Time deadline = op_->loop().Now() + kClaimPatience;
  while (true) {
    const auto claimed = co_await Swap(session_, std::nullopt, claim);
    const auto stored = co_await ReadKey(session_);
    METASTORE_CO_CHECK(stored);
    if (!*stored || (*stored)->login != key_.login) co_return false;
    if (ErrorOf(claimed) != Error::kBadVersion) METASTORE_CO_CHECK(claimed);
    if (claimed.ok() && claimed->stat.in_this_session) co_return true;
    if (op_->loop().Now() >= deadline) break;
    (void)co_await Sleep(op_->loop(), kClaimPoll);
  }
  co_return MakeError(Error::kMigrationFailed,
                      "another seal or undo is running; try again when that has ended");
}

bool KeyHolder::Made(const AccessList& list) const {
  return std::ranges::any_of(list, [this](const AccessEntry& entry) {
    return entry.scheme == holder().scheme && entry.id == holder().id;
  });
}

ListPtr KeyHolder::ListWith(AccessList others) const {
  others.push_back({holder().scheme, holder().id, AccessEntry::kAll});
  return std::make_shared<AccessList>(std::move(others));
}

std::string KeyHolder::PathOfPage(std::int64_t number) {
  return SequentialPath(JoinPath(kKeyPath, kPagePrefix), number);
}

Future<std::vector<std::int64_t>> KeyHolder::Pages() const {
  const std::string parent = kKeyPath;
  const auto names = co_await retrying::List(session_, parent);
  METASTORE_CO_CHECK(names);
  std::vector<std::int64_t> numbers;
  for (const std::string_view name : *names) {
    if (!name.starts_with(kPagePrefix)) continue;
    if (const auto number = ParseNumber<std::int64_t>(name.substr(kPagePrefix.size()))) {
      numbers.push_back(*number);
    }
  }
  std::ranges::sort(numbers);
  co_return numbers;
}

Future<std::vector<Result<AccessList>>> KeyHolder::GetLists(std::vector<std::string> paths) const {
  return retrying::Call(session_, &Backend::GetAccessLists, std::move(paths));
}

// A change to "/.metastore" would reach the stamps' parent too, unless the call names that itself.
Future<std::vector<absl::Status>> KeyHolder::SetLists(std::vector<AccessChange> changes) const {
  const std::size_t count = changes.size();
  const auto names = [&](std::string_view path) {
    return std::ranges::find(changes, path, &AccessChange::path) != changes.end();
  };
  if (names(kPrivateRoot) && !names(kStampsParent)) {
    const std::string stamps = kStampsParent;
    const auto list = co_await ReadList(session_, stamps);
    if (IsTransient(list.status())) co_return list.status();
    if (list.ok()) changes.push_back({stamps, std::make_shared<AccessList>(*list)});
  }
  auto statuses = co_await retrying::Call(session_, &Backend::SetAccessLists, changes);
  if (statuses.ok()) statuses->resize(count);
  co_return statuses;
}

Future<void> KeyHolder::Delete(std::string path) const {
  const Write remove = Write::Delete(std::move(path));
  Future<Written> deleting =
      retrying::Repeat(session_, [&] { return retrying::Commit(session_, remove); });
  const auto deleted = co_await deleting;
  co_return ErrorOf(deleted) == Error::kNotFound ? absl::OkStatus() : deleted.status();
}

void KeyHolder::LogProgress(std::string_view verb, const SealReport& report) const {
  op_->log().Info(fmt::format("{} {} records so far", verb, FormatCount(report.records)));
}

}  // namespace metastore::internal::seal
