#include "admin/holders.h"

#include <algorithm>

#include "core/path.h"
#include "core/text.h"
#include "locks/lock_parents.h"
#include "locks/queue.h"

namespace metastore::internal {
namespace {

// A token is the revision at which the record was created. Where the record's times show a later
// write, as of a new value, that revision is no longer known.
std::optional<Token> TokenOf(const Stat& stat) {
  if (stat.revision == 0 || stat.created != stat.modified) return std::nullopt;
  return stat.revision;
}

Holding HoldingAt(const std::string& path, const TreeNode& node) {
  Holding holding;
  holding.lock = holding.path = path;
  holding.record = {node.value, node.stat.value_or(Stat())};
  return holding;
}

Future<Holdings> GatherHoldings(std::shared_ptr<StoreCore> core, std::string root) {
  // An entry's place depends on the rest of its queue.
  const std::string top(ParseEntry(NameOf(root)) ? ParentOf(root) : root);
  const auto tree = co_await ScanTree(core, top);
  METASTORE_CO_CHECK(tree);
  Holdings holdings;
  holdings.unreadable = UnreadableIn(*tree);
  auto clients = co_await FetchClients(core, std::nullopt);
  if (ErrorOf(clients) == Error::kPermissionDenied) {
    holdings.unreadable.emplace_back(kMembersPath);
    clients = Clients();
  }
  METASTORE_CO_CHECK(clients);
  holdings.clients = *std::move(clients);
  holdings.records = FindHoldings(*tree, holdings.clients, core->traits());
  co_return std::move(holdings);
}

}  // namespace

std::string_view Name(HoldingKind kind) {
  if (kind == HoldingKind::kQueued) return "queued";
  return kind == HoldingKind::kResource ? "resource" : "ephemeral";
}

Future<Clients> FetchClients(std::shared_ptr<StoreCore> core,
                             std::optional<std::set<SessionId>> sessions) {
  if (!sessions) {
    const std::string parent(kMembersPath);
    const auto names = co_await core->Children(parent, {.fresh = true});
    METASTORE_CO_CHECK(names);
    sessions.emplace();
    for (const std::string& name : *names) {
      if (const auto session = ParseNumber<SessionId>(name, 16)) sessions->insert(*session);
    }
  }
  std::vector<std::pair<SessionId, Future<std::optional<Record>>>> reads;
  for (const SessionId session : *sessions) {
    reads.emplace_back(session, core->Get(MemberPath(session), {.fresh = true}));
  }
  Clients clients;
  for (auto& [session, read] : reads) {
    auto record = co_await read;
    if (ErrorOf(record) == Error::kPermissionDenied) record = Record();
    METASTORE_CO_CHECK(record);
    if (!*record) continue;
    ClientRecord& client = clients[session];
    client.fields = Json::Parse((*record)->value).value_or(Json());
    client.stat = (*record)->stat;
  }
  co_return std::move(clients);
}

Future<Clients> ReadClients(const Store& store, std::optional<std::set<SessionId>> sessions) {
  const auto& core = StoreAccess::CoreOf(store);
  return core->Run([core, sessions = std::move(sessions)] { return FetchClients(core, sessions); });
}

std::vector<Holding> FindHoldings(const RecordTree& tree, const Clients& clients,
                                  const Traits& traits) {
  std::vector<Holding> holdings;
  std::map<std::string_view, std::vector<std::string>> queues;
  for (const auto& [path, node] : tree) {
    const std::string_view name = NameOf(path);
    if (ParseEntry(name)) {
      // Contenders go by names alone, so even a persistent record has its place in a queue.
      if (tree.contains(ParentOf(path))) queues[ParentOf(path)].emplace_back(name);
    } else if (node.stat && node.stat->ephemeral && !IsChooser(name)) {
      Holding& holding = holdings.emplace_back(HoldingAt(path, node));
      const auto owner = clients.find(node.stat->session);
      if (owner == clients.end() || !MayLock(owner->second.fields, path)) continue;
      holding.kind = HoldingKind::kResource;
      holding.token = TokenOf(*node.stat);
    }
  }
  for (const auto& [lock, names] : queues) {
    const auto is_live = [&, &lock = lock](const std::string& name) {
      const TreeNode& node = tree.at(JoinPath(lock, name));
      return node.unreadable || (node.stat && node.stat->ephemeral);
    };
    if (std::ranges::none_of(names, is_live)) continue;
    const std::vector<QueueEntry> queue = ParseQueue(names);
    for (std::size_t place = 0; place < queue.size(); ++place) {
      const std::string path = JoinPath(lock, queue[place].name);
      Holding& holding = holdings.emplace_back(HoldingAt(path, tree.at(path)));
      holding.kind = HoldingKind::kQueued;
      holding.lock = lock;
      holding.demand = queue[place].demand.kind;
      holding.waits = !Blockers(queue[place].demand, std::span(queue).first(place)).empty();
      // Without atomic sequences the token comes from a counter that many locks share.
      const bool ours = clients.contains(holding.record.stat.session);
      if (ours && !holding.waits && traits.atomic_sequences) {
        holding.token = TokenOf(holding.record.stat);
      }
    }
  }
  std::ranges::stable_sort(holdings, {}, &Holding::lock);
  return holdings;
}

Future<Holdings> ReadHoldings(const Store& store, std::string root) {
  const auto& core = StoreAccess::CoreOf(store);
  return core->Run([core, root = std::move(root)] { return GatherHoldings(core, root); });
}

}  // namespace metastore::internal
