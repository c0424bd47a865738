// What the records of a Pulsar cluster tell about its running brokers and bookies.
#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "core/credentials.h"
#include "core/path.h"
#include "core/text.h"
#include "migration/control.h"
#include "migration/coordinator/blockers.h"
#include "migration/pulsar/layout.h"
#include "migration/pulsar/pulsar.h"

namespace metastore::internal::pulsar {
namespace {

// Each running broker and bookie has an ephemeral record below one of these, named by its address.
constexpr const char* kBrokers = "/loadbalance/brokers";
constexpr const char* kBookies = "/ledgers/available";
// Every bookie that has ever joined has a record here.
constexpr const char* kCookies = "/ledgers/cookies";

Future<std::vector<Entry>> EphemeralsBelow(std::shared_ptr<Session> store, std::string root) {
  std::vector<Entry> found;
  const PageHandler collect = [&found](std::vector<Entry> page) {
    for (Entry& entry : page) {
      if (entry.record.stat.ephemeral) found.push_back(std::move(entry));
    }
    return Succeeded();
  };
  const absl::Status scanned = co_await store->Scan(root, ScanOptions(), collect);
  METASTORE_CO_CHECK(scanned);
  co_return found;
}

// Such as "bookie b1:3181" and "broker p1:8080".
Future<std::set<std::string>> RegisteredServers(std::shared_ptr<Session> store) {
  std::set<std::string> servers;
  for (const bool of_brokers : {true, false}) {
    const std::string root = of_brokers ? kBrokers : kBookies;
    const auto entries = co_await EphemeralsBelow(store, root);
    METASTORE_CO_CHECK(entries);
    for (const Entry& entry : *entries) {
      servers.insert((of_brokers ? "broker " : "bookie ") + Printable(NameOf(entry.path)));
    }
  }
  co_return servers;
}

// Whether there are scalable topics, or a broker is set up for transactions on them.
Future<bool> UsesScalableTopics(std::shared_ptr<Session> source) {
  const auto tenants = co_await retrying::List(source, kTopics);
  METASTORE_CO_CHECK(tenants);
  const auto transactions = co_await retrying::List(source, "/txn");
  METASTORE_CO_CHECK(transactions);
  co_return !tenants->empty() || !transactions->empty();
}

// Each "ADDRESS (RELEASE)".
std::vector<std::string> BrokersOfOtherReleases(const std::vector<Entry>& brokers) {
  std::vector<std::string> others;
  for (const Entry& broker : brokers) {
    // Pulsar's two load managers name the field differently.
    const Json report = Json::Parse(broker.record.value).value_or(Json());
    const std::string release = report["brokerVersionString"].AsString().value_or(
        report["brokerVersion"].AsString().value_or("unknown"));
    if (release == kKnownRelease) continue;
    others.push_back(Printable(fmt::format("{} ({})", NameOf(broker.path), release)));
  }
  return others;
}

Future<std::vector<std::string>> OpenTransactions(std::shared_ptr<Session> source) {
  std::vector<std::string> open;
  const PageHandler collect = [&open](const std::vector<Entry>& page) {
    for (const Entry& entry : page) {
      if (IsOpenTransaction(entry.record.value)) open.push_back(Printable(NameOf(entry.path)));
    }
    return Succeeded();
  };
  const absl::Status scanned = co_await source->Scan(kHeaders, ScanOptions(), collect);
  METASTORE_CO_CHECK(scanned);
  std::sort(open.begin(), open.end());
  co_return open;
}

// A broker with the old URL writes a topic without the index entries of its properties.
Future<std::vector<std::string>> UnindexedTopics(std::shared_ptr<Session> target) {
  std::vector<std::string> topics;
  if (!target->traits().places_records) co_return topics;
  const PageHandler collect = [&topics](const std::vector<Entry>& page) {
    for (const Entry& entry : page) {
      if (entry.indexed || !IsTopic(entry.path)) continue;
      if (PlacementOf(entry.path, entry.record.value).value_or(nullptr))
        topics.push_back(entry.path);
    }
    return Succeeded();
  };
  ScanOptions options;
  options.census = true;
  const absl::Status scanned = co_await target->Scan(kTopics, options, collect);
  METASTORE_CO_CHECK(scanned);
  co_return topics;
}

std::string CountOfServers(const std::set<std::string>& servers, std::string_view kind) {
  const auto count =
      std::ranges::count_if(servers, [kind](const auto& name) { return name.starts_with(kind); });
  return fmt::format("{} {}{}", count, kind, count == 1 ? "" : "s");
}

}  // namespace

Future<void> MarkIfStopped(std::shared_ptr<Session> source) {
  if (source->traits().places_records) co_return absl::OkStatus();
  const auto counter = co_await retrying::Read(source, kProducerNames);
  // A record that may not be read is for the plan to report.
  if (ErrorOf(counter) != Error::kPermissionDenied) METASTORE_CO_CHECK(counter);
  if (!counter.ok() || !*counter) co_return absl::OkStatus();
  const auto root = co_await retrying::Read(source, kPulsarRoot);
  if (!root.ok() || *root) co_return root.status();
  const auto marked = co_await Swap(source, std::nullopt, Write::Put(kPulsarRoot, ""));
  co_return ErrorOf(marked) == Error::kBadVersion ? absl::OkStatus() : marked.status();
}

Future<std::vector<std::string>> Blockers(std::shared_ptr<Session> source) {
  std::vector<std::string> blockers;
  const auto scalable = co_await UsesScalableTopics(source);
  METASTORE_CO_CHECK(scalable);
  const auto brokers = co_await EphemeralsBelow(source, kBrokers);
  METASTORE_CO_CHECK(brokers);
  if (!*scalable || brokers->empty()) co_return blockers;

  const std::vector<std::string> others = BrokersOfOtherReleases(*brokers);
  if (!others.empty()) {
    blockers.push_back(fmt::format(
        "how Pulsar keeps scalable topics in Oxia is known only for {0}, and these brokers run "
        "another release: {1}; run {0} for the move, or use a metastore that knows theirs",
        kKnownRelease, Enumerate(others, others.size())));
  }
  const auto bridge = co_await retrying::Read(source, kBridgePath);
  METASTORE_CO_CHECK(bridge);
  if (*bridge) co_return blockers;
  const auto open = co_await OpenTransactions(source);
  METASTORE_CO_CHECK(open);
  if (!open->empty()) {
    blockers.push_back(fmt::format(
        "a broker that has moved would not hear of the end of these open Pulsar transactions: {}; "
        "keep `metastore migrate bridge` running beside the move, or stop their clients and let "
        "them end",
        Enumerate(*open, open->size())));
    co_return blockers;
  }
  // Pulsar never deletes these events, so they show whether any consumer has ever done this.
  const auto acknowledgements = co_await retrying::List(source, kSubscriptionEvents);
  METASTORE_CO_CHECK(acknowledgements);
  if (!acknowledgements->empty()) {
    blockers.emplace_back(
        "consumers of Pulsar's scalable topics acknowledge in transactions, and a broker that has "
        "moved would deliver their messages again; keep `metastore migrate bridge` running beside "
        "the move");
  }
  co_return blockers;
}

Future<std::vector<std::string>> Advice(std::shared_ptr<Session> source) {
  std::vector<std::string> advice;
  const auto scalable = co_await UsesScalableTopics(source);
  METASTORE_CO_CHECK(scalable);
  const auto bridge = co_await retrying::Read(source, kBridgePath);
  METASTORE_CO_CHECK(bridge);
  if (*scalable && !*bridge) {
    advice.emplace_back(
        "run `metastore migrate bridge` on the old store until every Pulsar broker has restarted "
        "with the new URL; without it, new transactions on scalable topics hold up delivery, and "
        "a topic that is created or split is not found by its properties");
  }
  co_return advice;
}

std::vector<std::string> TargetBlockers(const Url& target, const Options& options) {
  std::vector<std::string> blockers;
  const Credentials credentials = CredentialsFor(target, options).value_or(Credentials());
  if (credentials.tls || !credentials.ca_file.empty() || !credentials.cert_file.empty() ||
      !credentials.token.empty()) {
    blockers.emplace_back(
        "Pulsar's brokers open the target without TLS or a token; move by an address that needs "
        "neither, and give the coordinator no credentials for it");
  }
  if (target.hosts.size() > 1 || !target.parameters.empty()) {
    blockers.emplace_back(
        "Pulsar's brokers take only a URL of the form oxia://HOST:PORT/NAMESPACE; name one host, "
        "and no parameters");
  }
  return blockers;
}

Future<Dependants> DependantsOf(std::shared_ptr<Session> source, std::shared_ptr<Session> target) {
  // A server that switched keeps its old session, and with it its old record, until it stops.
  const auto switched = co_await RegisteredServers(source);
  METASTORE_CO_CHECK(switched);
  const auto running = co_await RegisteredServers(target);
  METASTORE_CO_CHECK(running);
  const auto cookies = co_await retrying::List(target, kCookies);
  METASTORE_CO_CHECK(cookies);
  const auto unindexed = co_await UnindexedTopics(target);
  METASTORE_CO_CHECK(unindexed);
  // One that has started since registers in the target, and here only as a nameless participant.
  auto participants = co_await EphemeralsBelow(source, kPulsarParticipants);
  METASTORE_CO_CHECK(participants);
  // Pulsar numbers its entries. Those of our clients, which are counted elsewhere, are longer.
  std::erase_if(*participants, [](const Entry& entry) {
    return NameOf(entry.path).size() != SequentialPath("id-", 0).size();
  });

  Dependants dependants;
  for (const std::string& server : *switched) {
    dependants.known.push_back(
        fmt::format("Pulsar {}, which has not restarted since the move", server));
  }
  for (const Entry& entry : *participants) {
    dependants.known.push_back(
        fmt::format("a Pulsar process that started with the old URL after the move (session {:#x})",
                    static_cast<std::uint64_t>(entry.record.stat.session)));
  }
  for (const std::string& topic : *unindexed) {
    dependants.known.push_back(fmt::format(
        "the Pulsar topic {}, whose indexes a broker dropped; `metastore migrate bridge` mends it",
        Quote(topic)));
  }
  std::set<std::string> unseen = *running;
  std::erase_if(unseen, [&switched](const std::string& name) { return switched->contains(name); });
  if (!unseen.empty()) {
    const std::vector<std::string> names(unseen.begin(), unseen.end());
    dependants.unknown.push_back(fmt::format(
        "{} and {} of Pulsar are registered only in the new store ({}); one with the old URL looks "
        "the same once its old session has expired, so check their settings",
        CountOfServers(unseen, "broker"), CountOfServers(unseen, "bookie"),
        Enumerate(names, names.size())));
  }
  std::vector<std::string> stopped;
  for (const std::string& address : *cookies) {
    if (!running->contains("bookie " + Printable(address))) stopped.push_back(Printable(address));
  }
  if (!stopped.empty()) {
    dependants.unknown.push_back(
        fmt::format("bookies that are not running ({}); check their settings",
                    Enumerate(stopped, stopped.size())));
  }
  dependants.unknown.emplace_back(
      "stopped brokers, and Pulsar's proxies, function workers and recovery daemons, which need "
      "have no record here; check their settings");
  co_return dependants;
}

}  // namespace metastore::internal::pulsar
