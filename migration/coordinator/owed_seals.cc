#include "migration/coordinator/owed_seals.h"

#include <fmt/core.h>

#include "core/path.h"
#include "migration/coordinator/blockers.h"
#include "migration/coordinator/pages.h"
#include "migration/seal/seal.h"

namespace metastore::internal {
namespace {

constexpr int kDebtFormat = 1;
constexpr std::string_view kDebtPrefix = "unsealed-";

std::string PathOfDebt(const OwedSeal& owed) {
  return fmt::format("{}/{}{}", kWayBackPath, kDebtPrefix, owed.left_by);
}

Future<std::string> PayDebt(std::shared_ptr<Operator> op, OwedSeal owed) {
  const absl::StatusOr<Url> url = Url::Parse(owed.target);
  METASTORE_CO_CHECK(url);
  const auto store = co_await op->Dial(*url, /*read_only=*/true, /*tries=*/4);
  METASTORE_CO_CHECK(store);
  const SessionScope scope(*store);
  const auto control = co_await ReadControl(*store);
  METASTORE_CO_CHECK(control);
  if (control->flag.attempt != owed.left_by) co_return std::string();
  const auto report = co_await SealStore(op, *url);
  METASTORE_CO_CHECK(report);
  std::string news = "the target is sealed again";
  if (!report->failures.empty()) {
    news += ", except for " + Enumerate(report->failures, report->failures.size());
  }
  co_return news;
}

}  // namespace

Future<std::vector<OwedSeal>> ReadOwedSeals(std::shared_ptr<Session> source) {
  const std::string parent = kWayBackPath;
  const auto names = co_await retrying::List(source, parent);
  METASTORE_CO_CHECK(names);
  std::vector<OwedSeal> debts;
  for (const std::string& name : *names) {
    if (!name.starts_with(kDebtPrefix)) continue;
    const std::string path = JoinPath(parent, name);
    const auto record = co_await retrying::Read(source, path);
    METASTORE_CO_CHECK(record);
    if (!*record) continue;
    const Json json = Json::Parse((*record)->value).value_or(Json());
    if (json["format"].AsInteger() != kDebtFormat) continue;
    OwedSeal& owed = debts.emplace_back();
    owed.left_by = name.substr(kDebtPrefix.size());
    owed.target = json["target"].AsString().value_or("");
    owed.version = (*record)->stat.version;
  }
  co_return debts;
}

Future<OwedSeal> OweSeal(std::shared_ptr<Session> source, std::string left_by, Url target) {
  OwedSeal owed;
  owed.left_by = std::move(left_by);
  owed.target = target.ToString();
  const Json json = Json::Object().Set("format", kDebtFormat).Set("target", owed.target);
  const Write write = Write::Put(PathOfDebt(owed), json.Dump());
  Future<Written> writing =
      retrying::Repeat(source, [&] { return retrying::Commit(source, write); });
  const auto written = co_await writing;
  METASTORE_CO_CHECK(written);
  owed.version = written->stat.version;
  co_return owed;
}

Future<void> ForgetSeal(std::shared_ptr<Session> source, OwedSeal owed) {
  Write write = Write::Delete(PathOfDebt(owed));
  write.if_version = owed.version;
  const auto deleted = co_await retrying::Commit(source, write);
  co_return deleted.status();
}

Future<std::string> SealAgain(std::shared_ptr<Operator> op, std::shared_ptr<Session> source,
                              OwedSeal owed) {
  const Subscription finishing = op->Finishing();
  const auto news = co_await PayDebt(op, owed);
  if (!news.ok()) {
    co_return fmt::format("the target is not sealed any more ({}); run `migrate abort` on {}",
                          MessageOf(news.status()), op->source().ToString());
  }
  (void)co_await ForgetSeal(source, owed);
  co_return *news;
}

}  // namespace metastore::internal
