#include "admin/evict.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/path.h"
#include "core/text.h"
#include "locks/evictions.h"
#include "locks/queue.h"
#include "migration/control.h"

namespace metastore::internal {
namespace {

constexpr Duration kEvictionPoll = milliseconds(100);

std::string IdentityOf(const ClientRecord& client) {
  return client.fields["identity"].AsString().value_or("");
}

// Why `holder` cannot be evicted; OK if it can.
absl::Status CheckEvictable(const Holding& holder, const Clients& clients) {
  const auto refuse = [&](Error kind, std::string_view why) {
    return MakeError(kind,
                     fmt::format("cannot evict the holder of {}: {}", Quote(holder.lock), why));
  };
  const SessionId session = holder.record.stat.session;
  if (session == 0) {
    return refuse(Error::kUnsupported,
                  Quote(holder.path) + " is a persistent record, or this login may not read it");
  }
  const auto owner = clients.find(session);
  if (owner == clients.end()) {
    return refuse(Error::kUnsupported,
                  fmt::format("its session {:016x} is no member of this store, so it takes no "
                              "requests. Use the URL that the holder uses, or stop its process",
                              session));
  }
  const Json& member = owner->second.fields;
  const std::string who = LabelOf(member.Dump());
  if (holder.kind == HoldingKind::kEphemeral) {
    return refuse(Error::kNotFound, fmt::format("it is no lock, but an ephemeral record of {}; "
                                                "`rm` deletes it",
                                                who));
  }
  if (member["evictable"].AsBool() != true ||
      !ValidatePath(EvictionsPath(IdentityOf(owner->second))).ok()) {
    return refuse(Error::kUnsupported,
                  fmt::format("{} is of a release that takes no requests; stop that process", who));
  }
  return absl::OkStatus();
}

Future<Holdings> FindHolders(std::shared_ptr<StoreCore> core, std::string path) {
  const bool one_entry = ParseEntry(NameOf(path)).has_value();
  const std::string lock(one_entry ? ParentOf(path) : path);
  const auto tree = co_await ScanTree(core, lock);
  METASTORE_CO_CHECK(tree);
  if (tree->contains(lock) && tree->at(lock).unreadable) {
    co_return MakeError(Error::kPermissionDenied, "this login may not read " + Quote(lock));
  }
  auto clients = co_await FetchClients(core, std::nullopt);
  METASTORE_CO_CHECK(clients);
  Holdings found;
  found.clients = *std::move(clients);
  found.records = FindHoldings(*tree, found.clients, core->traits());
  std::erase_if(found.records, [&](const Holding& each) {
    return each.waits || (one_entry ? each.path : each.lock) != path;
  });
  if (found.records.empty()) {
    co_return MakeError(Error::kNotFound, "no one holds a lock at " + Quote(path));
  }
  for (const Holding& holder : found.records) {
    const absl::Status evictable = CheckEvictable(holder, found.clients);
    METASTORE_CO_CHECK(evictable);
  }
  co_return std::move(found);
}

// The eviction of one holder. It must outlive the futures of its methods.
class Eviction {
 public:
  Eviction(std::shared_ptr<StoreCore> core, const Holding& holder, const ClientRecord& client)
      : core_(std::move(core)),
        identity_(IdentityOf(client)),
        who_(LabelOf(client.fields.Dump())),
        original_(holder.record) {
    request_.lock = holder.lock;
    request_.record = holder.path;
    request_.revision = holder.record.stat.revision;
    request_.by = core_->options().name.empty() ? "an operator" : core_->options().name;
  }

  Future<void> Run(Time deadline) {
    while (true) {
      const auto over = co_await Step();
      if (over.ok() && *over) co_return absl::OkStatus();
      absl::Status status = over.status();
      const Error kind = ErrorOf(status);
      const bool passing = status.ok() || IsTransient(status) || kind == Error::kTimeout ||
                           kind == Error::kBadVersion || kind == Error::kOutcomeUnknown;
      if (!passing || core_->loop()->Now() >= deadline) co_return Unfinished(status);
      status = co_await core_->Sleep(kEvictionPoll);
      if (!status.ok()) co_return Unfinished(status);
    }
  }

 private:
  // Whether the holder has let go.
  Future<bool> Step() {
    if (!posted_in_) {
      const absl::Status posted = co_await Post();
      METASTORE_CO_CHECK(posted);
    }
    const auto requests = co_await core_->Get(EvictionsPath(identity_), {.fresh = true});
    METASTORE_CO_CHECK(requests);
    const auto record = co_await core_->Get(request_.record, {.fresh = true});
    METASTORE_CO_CHECK(record);
    if (!*record) co_return true;
    const Stat& stat = (*record)->stat;
    // A migration does not copy requests, so the absence of one means nothing in another epoch.
    if (stat.version.epoch() != posted_in_) {
      posted_in_.reset();
      heard_ = false;
      co_return false;
    }
    heard_ = !*requests || !Lists(ParseEvictions((*requests)->value));
    if (request_.record != request_.lock) co_return false;

    // The path may have a successor's record by now.
    if (heard_ && IsSuccessors(stat)) co_return true;
    if (stat.session == original_.stat.session) co_return false;
    const std::set<SessionId> owner = {stat.session};
    const auto clients = co_await FetchClients(core_, owner);
    METASTORE_CO_CHECK(clients);
    co_return clients->empty() || IdentityOf(clients->begin()->second) != identity_;
  }

  // A client deletes a request only once its handle has let go. So a record that has changed by
  // then is a later handle's, unless it never was a lock and has only got a new value.
  bool IsSuccessors(const Stat& stat) const {
    const Stat& before = original_.stat;
    const bool rewritten = stat.session == before.session && stat.created &&
                           stat.created == before.created && stat.created != stat.modified;
    return stat.revision != before.revision && !rewritten;
  }

  bool Lists(const std::optional<std::vector<EvictionRequest>>& requests) const {
    return requests && std::ranges::count(*requests, request_) != 0;
  }

  // Adds the request to those that the holder's client has yet to hear.
  Future<void> Post() {
    const std::string path = EvictionsPath(identity_);
    const auto present = co_await core_->Get(path, {.fresh = true});
    METASTORE_CO_CHECK(present);
    std::optional<std::vector<EvictionRequest>> requests(std::in_place);
    if (*present) requests = ParseEvictions((*present)->value);
    if (!requests) {
      co_return MakeError(Error::kCorrupt,
                          fmt::format("{} is damaged, or of a later release; delete it with the "
                                      "store's own tools",
                                      Quote(path)));
    }
    if (!Lists(requests)) requests->push_back(request_);
    WriteCall call(Write::Put(path, SerializeEvictions(*requests)));
    call.write.if_absent = !*present;
    if (*present) call.write.if_version = (*present)->stat.version;
    const auto written = co_await core_->Submit(std::move(call));
    may_be_posted_ = may_be_posted_ || written.ok() || ErrorOf(written) == Error::kOutcomeUnknown;
    METASTORE_CO_CHECK(written);
    posted_in_ = written->stat.version.epoch();
    co_return absl::OkStatus();
  }

  absl::Status Unfinished(const absl::Status& error) const {
    const std::string lock = Quote(request_.lock);
    if (!may_be_posted_) return Annotate(error, "cannot evict the holder of " + lock);
    std::string why = fmt::format("{} may have been asked to give up {}, but then: {}", who_, lock,
                                  MessageOf(error));
    if (error.ok() && heard_) {
      why = fmt::format(
          "{} has heard the request, but still has its record at {}; if that stays, "
          "it is no lock, and `rm` deletes it",
          who_, lock);
    } else if (error.ok()) {
      why = fmt::format(
          "{} has not let go. The request stays, so its hold on {} ends when it "
          "hears of it or its session expires",
          who_, lock);
    }
    return MakeError(Error::kOutcomeUnknown, why);
  }

  const std::shared_ptr<StoreCore> core_;
  const std::string identity_;
  const std::string who_;
  // The holder's record as it was first read.
  const Record original_;
  EvictionRequest request_;
  // The store's epoch when the request was written.
  std::optional<std::uint32_t> posted_in_;
  bool may_be_posted_ = false;
  // The client has deleted the request.
  bool heard_ = false;
};

Future<void> EvictOne(Eviction eviction, Time deadline) {
  co_return co_await eviction.Run(deadline);
}

Future<Holdings> EvictAll(std::shared_ptr<StoreCore> core, std::string path, Duration wait) {
  auto holders = co_await FindHolders(core, path);
  METASTORE_CO_CHECK(holders);
  const Time deadline = core->DeadlineFor(wait);
  std::vector<Future<void>> evictions;
  for (const Holding& holder : holders->records) {
    const ClientRecord& client = holders->clients.at(holder.record.stat.session);
    evictions.push_back(EvictOne(Eviction(core, holder, client), deadline));
  }
  const absl::Status evicted = co_await AllOf(std::move(evictions));
  METASTORE_CO_CHECK(evicted);
  (void)co_await SweepEvictions(core);
  co_return std::move(holders);
}

}  // namespace

Future<Holdings> Evict(const Store& store, std::string path, Duration wait) {
  const auto& core = StoreAccess::CoreOf(store);
  if (auto valid = MakeDelete(path, {}); !valid.ok()) return core->Refuse<Holdings>(valid.status());
  return core->Run([core, path = std::move(path), wait] { return EvictAll(core, path, wait); });
}

}  // namespace metastore::internal
