// `metastore locks`, `clients` and `evict`.
#include <fmt/format.h>

#include <algorithm>

#include "admin/evict.h"
#include "cli/reports.h"
#include "core/path.h"
#include "core/text.h"

namespace metastore::cli {
namespace {

using internal::Clients;
using internal::Holding;
using internal::HoldingKind;
using internal::Holdings;
using internal::Printable;

// Sets `since` and `age_seconds`, which are null where the store keeps no times.
void SetAge(Json& object, const Stat& stat) {
  object.Set("since", Json()).Set("age_seconds", Json());
  if (!stat.created) return;
  const auto age = std::chrono::system_clock::now() - *stat.created;
  object.Set("since", FormatTime(*stat.created));
  object.Set("age_seconds",
             std::max<std::int64_t>(std::chrono::floor<std::chrono::seconds>(age).count(), 0));
}

// "42s", "5m07s", "3h05m" or "12d04h".
std::string FormatAge(std::int64_t seconds) {
  const std::int64_t minutes = seconds / 60;
  const std::int64_t hours = minutes / 60;
  if (minutes == 0) return fmt::format("{}s", seconds);
  if (hours == 0) return fmt::format("{}m{:02}s", minutes, seconds % 60);
  if (hours < 24) return fmt::format("{}h{:02}m", hours, minutes % 60);
  return fmt::format("{}d{:02}h", hours / 24, hours % 24);
}

// As `holders` and `waiters` have it.
std::string HolderName(const Holding& holding) {
  const std::string& value = holding.record.value;
  if (holding.kind != HoldingKind::kQueued) return value;
  return fmt::format("{} ({})", value.empty() ? internal::NameOf(holding.path) : value,
                     Name(holding.demand));
}

Json DescribeHolding(const Holding& holding, const Clients& clients) {
  Json object = Json::Object().Set("name", HolderName(holding)).Set("record", holding.path);
  object.Set("holds", !holding.waits);
  SetOwner(object, holding.record.stat.session, clients);
  SetAge(object, holding.record.stat);
  object.Set("token", holding.token ? Json(*holding.token) : Json());
  return object;
}

// "pid 7 on HOST, for 5m07s, token 12", as far as `described` has those.
std::string Particulars(const Json& described) {
  std::vector<std::string> parts;
  if (const auto host = described["host"].AsString()) {
    parts.push_back(fmt::format("pid {} on {}", described["pid"].Dump(), *host));
  } else if (const auto owner = described["owner"].AsString()) {
    parts.push_back("session " + *owner);
  }
  if (const auto age = described["age_seconds"].AsInteger()) {
    parts.push_back("for " + FormatAge(*age));
  }
  if (const auto token = described["token"].AsInteger()) {
    parts.push_back(fmt::format("token {}", *token));
  }
  return Printable(fmt::format("{}", fmt::join(parts, ", ")));
}

std::string HoldingLine(const Json& described) {
  constexpr std::size_t kLongestName = 200;
  const std::string name = *described["name"].AsString();
  const std::string particulars = Particulars(described);
  return fmt::format("{}{}{}\n",
                     name.size() > kLongestName ? internal::Quote(name) : Printable(name),
                     particulars.empty() ? "" : "  ", particulars);
}

// What one session has.
struct Possessions {
  std::vector<std::string> holds;
  std::vector<std::string> waits;
  std::vector<std::string> ephemerals;

  void AddTo(Json& object, std::string& text) const {
    object.Set("holds", Json::Array(holds)).Set("waits", Json::Array(waits));
    object.Set("ephemerals", Json::Array(ephemerals));
    text += Lines(holds, "  holds  ") + Lines(waits, "  waits  ") + Lines(ephemerals, "  owns   ");
  }
};

Json DescribeClient(SessionId session, const internal::ClientRecord& client) {
  const Json& member = client.fields;
  Json object = Json::Object().Set("session", fmt::format("{:016x}", session));
  for (const char* key : {"name", "host", "pid", "release", "url"}) object.Set(key, member[key]);
  // Only the first release wrote neither field.
  if (!member.is_null() && member["release"].is_null() && member["capabilities"].is_null()) {
    object.Set("release", "0.1.0");
  }
  const bool guest = member["guest"].AsBool().value_or(false);
  object.Set("role", member["role"].AsString().value_or(guest ? "guest" : "client"));
  SetAge(object, client.stat);
  return object;
}

std::string ClientLines(const Json& client) {
  const auto text = [&](std::string_view key) { return client[key].AsString().value_or(""); };
  std::string line = text("name").empty() ? "(no name)" : text("name");
  if (text("role") != "client") line += fmt::format(" [{}]", text("role"));
  std::string about = "session " + text("session");
  if (!text("release").empty()) about += ", release " + text("release");
  if (!text("url").empty()) about += ", opened " + text("url");
  return fmt::format("{}  {}\n  {}\n", Printable(line), Particulars(client), Printable(about));
}

}  // namespace

void ListLocks(Context& context, const Arguments& arguments) {
  const Holdings found = Await(internal::ReadHoldings(context.Reader(), RootOf(arguments)));
  Json locks = Json::Array();
  std::string text;
  std::string others;
  for (auto next = found.records.begin(); next != found.records.end();) {
    const Holding& first = *next;
    Json holders = Json::Array();
    Json waiters = Json::Array();
    Json contenders = Json::Array();
    if (first.kind != HoldingKind::kEphemeral) text += Lines({first.lock});
    for (; next != found.records.end() && next->lock == first.lock; ++next) {
      const Json described = DescribeHolding(*next, found.clients);
      (next->waits ? waiters : holders).Append(described["name"]);
      contenders.Append(described);
      if (next->kind == HoldingKind::kEphemeral) {
        others += fmt::format("  {}  {}\n", Printable(next->path), Particulars(described));
      } else {
        text += (next->waits ? "  waits  " : "  holds  ") + HoldingLine(described);
      }
    }
    Json lock = Json::Object().Set("path", first.lock).Set("kind", Name(first.kind));
    lock.Set("holders", std::move(holders)).Set("waiters", std::move(waiters));
    lock.Set("contenders", std::move(contenders));
    locks.Append(std::move(lock));
  }
  if (!others.empty()) text += "other ephemeral records:\n" + others;
  Json object = Json::Object();
  object.Set("locks", std::move(locks));
  const absl::Status shortfall = ReportUnreadable(object, found.unreadable);
  context.Conclude(std::move(object), text, shortfall);
}

void ListClients(Context& context, const Arguments& arguments) {
  const Holdings found = Await(internal::ReadHoldings(context.Reader(), RootOf(arguments)));
  std::map<SessionId, Possessions> sessions;
  for (const auto& [session, client] : found.clients) sessions[session];
  for (const Holding& holding : found.records) {
    if (holding.record.stat.session == 0) continue;
    Possessions& has = sessions[holding.record.stat.session];
    auto& locks = holding.waits ? has.waits : has.holds;
    (holding.kind == HoldingKind::kEphemeral ? has.ephemerals : locks).push_back(holding.lock);
  }

  Json clients = Json::Array();
  Json outsiders = Json::Array();
  std::string text;
  std::string outsiders_text;
  for (const auto& [session, has] : sessions) {
    if (const auto client = found.clients.find(session); client != found.clients.end()) {
      Json described = DescribeClient(session, client->second);
      text += ClientLines(described);
      has.AddTo(described, text);
      clients.Append(std::move(described));
    } else {
      Json described = Json::Object().Set("session", fmt::format("{:016x}", session));
      outsiders_text += fmt::format("session {:016x}, which is no member\n", session);
      has.AddTo(described, outsiders_text);
      outsiders.Append(std::move(described));
    }
  }
  Json object = Json::Object();
  object.Set("clients", std::move(clients)).Set("outsiders", std::move(outsiders));
  const absl::Status shortfall = ReportUnreadable(object, found.unreadable);
  context.Conclude(std::move(object), text + outsiders_text, shortfall);
}

void EvictHolders(Context& context, const Arguments& arguments) {
  const std::string& path = PathOf(arguments);
  const Duration wait = arguments.Time("wait").value_or(std::chrono::minutes(1));
  context.NamedUrl("evict");
  const Holdings found = AwaitWrite(internal::Evict(context.Writer(), path, wait));
  Json evicted = Json::Array();
  std::string text;
  for (const Holding& holder : found.records) {
    Json described = DescribeHolding(holder, found.clients);
    text += "evicted " + HoldingLine(described);
    evicted.Append(std::move(described));
  }
  context.Print(Json::Object().Set("path", path).Set("evicted", std::move(evicted)), text);
}

}  // namespace metastore::cli
