#include "tests/fuzz/parsers.h"

#include <stdexcept>

#include "cli/arguments.h"
#include "cli/failure.h"
#include "core/credentials.h"
#include "core/findings.h"
#include "core/path.h"
#include "core/text.h"
#include "locks/evictions.h"
#include "locks/queue_shares.h"
#include "migration/control.h"
#include "migration/coordinator/pages.h"
#include "migration/seal/records.h"
#include "tests/fuzz/dumps.h"
#ifdef METASTORE_WITH_ZOOKEEPER
#include "backends/zookeeper/quota.h"
#include "backends/zookeeper/syntax.h"
#include "backends/zookeeper/tls.h"
#include "backends/zookeeper/version.h"
#include "backends/zookeeper/wire.h"
#endif

namespace metastore::testing {
namespace {

using namespace internal;
using namespace std::string_literals;

void Require(bool holds, const char* property) {
  if (!holds) throw std::logic_error(property);
}

// An error is of the promised kind, and safe to print.
bool Accepted(const absl::Status& status, Error kind) {
  if (status.ok()) return true;
  Require(ErrorOf(status) == kind, "the error is of the promised kind");
  Require(Printable(MessageOf(status)) == MessageOf(status), "the error is printable");
  return false;
}

bool CheckUrl(std::string_view input) {
  const auto url = Url::Parse(input);
  if (!Accepted(url.status(), Error::kInvalidArgument)) return false;
  const auto again = Url::Parse(url->ToString());
  Require(again.ok() && *again == *url, "a URL reads back as it was written");
  return true;
}

bool CheckPath(std::string_view input) {
  if (!Accepted(ValidatePath(input), Error::kInvalidArgument)) return false;
  Require(Printable(input) == input, "a path is printable");
  Require(ValidatePath(ParentOf(input)).ok(), "a path's parent is a path");
  Require(JoinPath(ParentOf(input), NameOf(input)) == input, "a path is its parent and its name");
  return true;
}

template <typename T>
bool CheckRecord(std::string_view input) {
  const auto record = T::Parse(input);
  if (!Accepted(record.status(), Error::kCorrupt)) return false;
  const auto again = T::Parse(record->Serialize());
  Require(again.ok() && again->Serialize() == record->Serialize(), "a record reads back");
  return true;
}

bool CheckControl(std::string_view input) {
  Require(Printable(LabelOf(input)) == LabelOf(input), "a member's label is printable");
  if (const auto flag = Flag::Parse(input); flag.ok()) {
    Require(flag->history.runs.size() <= History::kMostRuns, "a history is bounded");
  }
  const bool marker = CheckRecord<Marker>(input);
  return CheckRecord<Flag>(input) || marker;
}

bool CheckEvictions(std::string_view input) {
  const auto requests = ParseEvictions(input);
  if (!requests) return false;
  Require(ParseEvictions(SerializeEvictions(*requests)) == requests, "requests read back");
  return true;
}

bool CheckSeal(std::string_view input) {
  const bool key = CheckRecord<seal::Key>(input);
  return CheckRecord<seal::SavedLists>(input) || key;
}

bool CheckPage(std::string_view input) {
  const auto words = ParsePage(input);
  Require(!words || SerializePage(*words) == input, "a page has one spelling");
  return words.has_value();
}

bool CheckLedger(std::string_view input) {
  const auto ledger = Ledger::Parse(input);
  if (!ledger) return false;
  const auto again = Ledger::Parse(ledger->ToString());
  Require(again && again->ToString() == ledger->ToString(), "a ledger reads back");
  return true;
}

std::string SomeLedger() {
  Ledger ledger;
  ledger.Leave("/lock", 7, {.made = true, .draws = 12});
  return ledger.ToString();
}

bool CheckCredentials(std::string_view input) {
  return Accepted(ParseCredentials(input).status(), Error::kInvalidArgument);
}

bool CheckShellLine(std::string_view input) {
  try {
    std::size_t bytes = 0;
    for (const std::string& word : cli::SplitLine(input)) bytes += word.size();
    Require(bytes <= input.size(), "words are no longer than their line");
    return true;
  } catch (const cli::Failure&) {
    return false;
  }
}

#ifdef METASTORE_WITH_ZOOKEEPER
bool CheckZooKeeperReply(std::string_view input) {
  std::string_view frame;
  if (zk::wire::TakeFrame(input, frame) != zk::wire::Framing::kComplete) return false;
  zk::wire::DecodeHandshake(frame);
  const auto reply = zk::wire::DecodeReply(frame);
  if (!reply) return false;
  bool accepted = zk::wire::DecodeNotification(reply->body).has_value();
  if (const auto token = zk::wire::DecodeSaslToken(reply->body)) {
    Require(token->size() < reply->body.size(), "a token lies within its reply");
    accepted = true;
  }
  accepted = zk::wire::DecodeAcl(reply->body) || accepted;
  for (const auto query : {zk::Query::kData, zk::Query::kChildren, zk::Query::kDescendants}) {
    zk::wire::DecodeReadAlone(query, *reply);
  }
  for (std::size_t count = 0; count < 4; ++count) {
    const auto results = zk::wire::DecodeResults(reply->body, count);
    Require(!results || results->size() == count, "a reply has as many results as were asked for");
    accepted = accepted || results;
  }
  return accepted;
}

bool CheckZooKeeperLogin(std::string_view input) {
  const auto entries = ParseCredentials("[zk://h]\n" + std::string(input));
  if (!entries.ok()) return false;
  const Credentials& given = entries->front().second;
  const auto access = zk::ToAccess(given);
  if (!Accepted(access.status(), Error::kInvalidArgument)) return false;
  const bool asks_for_tls =
      given.tls || !(given.ca_file + given.cert_file + given.key_file).empty();
  Require(access->tls.has_value() == asks_for_tls, "TLS is never dropped");
  Require(access->sasl.has_value() == AsksForSasl(given), "a SASL login is never dropped");
  Require(!access->sasl || access->digest.empty(), "a SASL password is not sent as a digest");
  return true;
}

bool CheckZooKeeperStatus(std::string_view input) {
  const std::string version = zk::ParseServerVersion(input);
  Require(version.find_first_not_of("0123456789.") == std::string::npos, "a release is numbers");
  for (const int part : ParseRelease(version)) Require(part >= 0, "no part of it is negative");
  return zk::IsKeeper(input) || !version.empty();
}

bool CheckZooKeeperEnsemble(std::string_view input) {
  const auto ensemble = zk::ParseEnsemble(input);
  if (!ensemble.ok()) return false;
  const auto addresses = zk::ClientAddresses(*ensemble, HostPort{"127.0.0.1", 2181});
  Require(addresses.size() <= ensemble->servers.size(), "a server has at most one address");
  return true;
}

bool CheckZooKeeperQuota(std::string_view input) {
  const zk::Quota quota = zk::Quota::Parse("/a", input, input);
  Require(quota.Admits(0, 0), "there is always room for nothing");
  Require(Printable(quota.Describe()) == quota.Describe(), "a quota is printable");
  return quota.max_records || quota.max_bytes;
}

// What a server sends in reply to the client's first record. The client trusts no one.
bool CheckTlsRecords(std::string_view input) {
  static const zk::TlsContext context = *zk::Certificates(zk::TlsFiles(), Log()).Load();
  std::string records;
  std::string text;
  auto connection = zk::TlsConnection::Start(context, "localhost", records);
  Require(connection.ok(), "a handshake starts");
  const absl::Status status = connection->Decrypt(input, text, records);
  Require(text.empty() && !connection->established(), "nothing passes before the handshake");
  Require(Printable(MessageOf(status)) == MessageOf(status), "the error is printable");
  return status.ok();
}

std::string Words(std::initializer_list<int> words) {
  std::string bytes;
  for (const int word : words) {
    for (int shift = 24; shift >= 0; shift -= 8) bytes += static_cast<char>(word >> shift);
  }
  return bytes;
}

std::string Reply(int xid, const std::string& body) {
  return Words({static_cast<int>(body.size()) + 16, xid, 0, 7, 0}) + body;
}

std::vector<std::string> ZooKeeperReplies() {
  const auto result = [](int type) { return Words({type}) + '\0' + Words({0}); };
  const std::string end = Words({-1}) + '\1' + Words({-1});
  return {Reply(0, Words({5}) + "token"), Reply(-1, Words({3, 3, 2}) + "/a"),
          Reply(1, result(4) + Words({1}) + "v" + std::string(68, '\0') + end),
          Reply(3, Words({1, 31, 5}) + "world" + Words({6}) + "anyone" + std::string(68, '\0')),
          Reply(2, result(8) + Words({2, 1}) + "a" + Words({1}) + "b" + end)};
}
#endif

}  // namespace

std::vector<Parser> Parsers() {
  return {
#ifdef METASTORE_WITH_ZOOKEEPER
      {"zookeeper_urls",
       CheckUrl,
       {"ZK://h1:2181, [::1]/a/b/", "h1.example:1,h2/kafka",
        "uri='metadata-store:zk+null://a;b:1//k,c:2/k'", "a,b:2:/hbase"}},
      {"zookeeper_replies", CheckZooKeeperReply, ZooKeeperReplies()},
      {"zookeeper_statuses",
       CheckZooKeeperStatus,
       {"Zookeeper version: 3.8.0-abc, built on 2024\nMode: follower\n",
        "ClickHouse Keeper version: v24.8.1.1-stable\n"}},
      {"zookeeper_ensembles",
       CheckZooKeeperEnsemble,
       {"server.1=a:2888:3888:participant;0.0.0.0:2181\n"
        "server.2=[::1]:1:2|b:1:2:observer;2181\nversion=100000000"}},
      {"zookeeper_quotas",
       CheckZooKeeperQuota,
       {"count=5,bytes=-1=;byteHardLimit=-1;countHardLimit=10"}},
      {"tls_records",
       CheckTlsRecords,
       {"\x16\x03\x03\x00\x08\x02\x00\x00\x46\x03\x03\x01\x02"s, "\x15\x03\x03\x00\x02\x02"s}},
      {"zookeeper_logins",
       CheckZooKeeperLogin,
       {"sasl=GSSAPI\nkeytab=k\nprincipal=a@B\nservice_principal=zk/_HOST\nca_file=c\n",
        "sasl=digest-md5\nuser=u\npassword=p\ncert_file=c\nkey_file=k\n"
        "acl=auth::cdrwa,x509:CN=a,O=b:r\n"}},
#endif
      {"embedded_urls", CheckUrl, {"memory://name?scope=identity"}},
      {"paths", CheckPath, {"/", "/a/größe/.名前"}},
      {"control_records",
       CheckControl,
       {R"({"phase":"COPYING","targetUrl":"oxia://h/n","format":1,"attempt":"a","witness":"/m",)"
        R"("epoch":1,"maxPauseMs":10000})",
        R"({"phase":"NOT_STARTED","history":[{"attempt":"a","source":"zk://h","target":"etcd://h",)"
        R"("by":"größe","startedMs":1,"endedMs":2,"phase":"completed"}],"moves":["a"],)"
        R"("reachedEpoch":1})",
        R"({"state":"proposed","replacing":{"attempt":"b","contents":"copy","spared":["/k"]}})",
        R"({"format":1,"state":"proposed","epoch":0,"source":"zk://h","sourceEpoch":2})"}},
      {"evictions",
       CheckEvictions,
       {R"({"format":1,"requests":[{"lock":"/l","record":"/l","revision":7,"by":"me"}]})"}},
      {"seals",
       CheckSeal,
       {R"({"format":1,"login":"a:b","holder":{"scheme":"digest","id":"a:c","rights":0}})",
        R"({"format":1,"lists":[{"acl":[{"scheme":"ip","id":"::1","rights":5}],"paths":["/a"]}]})"}},
      {"way_back_pages", CheckPage, {SerializePage(internal::Words{7, 1ULL << 63})}},
      {"queue_ledgers", CheckLedger, {SomeLedger()}},
      DumpParser(),
      {"credentials", CheckCredentials, {"# ours\r\n[memory:a]\nuser = u\npassword='p'\ntls=on\n"}},
      {"shell_lines", CheckShellLine, {R"(put --ephemeral '/a b' "x\n\x41" {"a":1} # note)"}},
  };
}

}  // namespace metastore::testing
