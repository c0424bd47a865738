#include "admin/doctor.h"

#include <fmt/format.h>

#include <algorithm>

#include "admin/holders.h"
#include "core/findings.h"
#include "core/path.h"
#include "core/text.h"
#include "locks/queue_shares.h"
#include "migration/control.h"
#include "migration/raise.h"
#include "migration/roots.h"
#include "migration/seal/records.h"

namespace metastore::internal {
namespace {

constexpr std::size_t kMostPathsNamed = 10;

std::string NameSome(const std::vector<std::string>& paths) {
  std::string text;
  for (std::size_t i = 0; i < std::min(paths.size(), kMostPathsNamed); ++i) {
    text += (i == 0 ? "" : ", ") + Quote(paths[i]);
  }
  if (paths.size() <= kMostPathsNamed) return text;
  return fmt::format("{} and {} more", text, FormatCount(paths.size() - kMostPathsNamed));
}

// The seal of a root inside this one keeps its records from others on purpose.
bool IsOfSeal(std::string_view path) {
  const auto root = InnerRootOf(path);
  return root && IsWithin(path.substr(root->size()), seal::kKeyPath);
}

enum class OwnFormat { kUnchecked, kJson, kLedger };

// Of a record below kPrivateRoot. The flag and the marker have checks of their own.
OwnFormat FormatOf(std::string_view path) {
  path.remove_prefix(std::min(path.size(), kPrivateRoot.size() + 1));
  if (path.starts_with("queues/")) return OwnFormat::kLedger;
  const bool json = path == "identity" || path == "outer" || path == "versions/index" ||
                    path.starts_with("members/") || path.starts_with("inner/") ||
                    path.starts_with("holders-") || path.starts_with("evict-");
  return json ? OwnFormat::kJson : OwnFormat::kUnchecked;
}

bool IsLegible(OwnFormat format, std::string_view value) {
  if (format == OwnFormat::kLedger) return Ledger::Parse(value).has_value();
  const Json json = Json::Parse(value).value_or(Json());
  return json.type() == Json::Type::kObject && json["format"].AsInteger().value_or(1) == 1;
}

// It must outlive the future of Run.
class Checkup {
 public:
  explicit Checkup(std::shared_ptr<StoreCore> core) : core_(std::move(core)) {}

  Future<Diagnosis> Run(std::optional<Token> seen) {
    const auto route = co_await core_->CurrentRoute();
    METASTORE_CO_CHECK(route);
    auto servers = co_await retrying::Call(route->session, &Backend::Diagnose);
    METASTORE_CO_CHECK(servers);
    diagnosis_ = *std::move(servers);
    CheckTokens(route->epoch, seen);
    const auto clients = co_await FetchClients(core_, std::nullopt);
    if (ErrorOf(clients) != Error::kPermissionDenied) METASTORE_CO_CHECK(clients);
    if (clients.ok()) CheckWitnesses(route->epoch, *clients);
    absl::Status status = co_await CheckMove(route->session);
    if (ErrorOf(status) != Error::kPermissionDenied) METASTORE_CO_CHECK(status);
    if (!status.ok()) diagnosis_.unchecked.push_back("migrations: " + MessageOf(status));
    status = co_await CheckOwnRecords();
    METASTORE_CO_CHECK(status);

    const auto tree = co_await ScanTree(core_, "/");
    METASTORE_CO_CHECK(tree);
    CheckSequences(*tree);
    CheckSessions(*tree);
    std::vector<std::string> hidden = UnreadableIn(*tree);
    std::erase_if(hidden, IsOfSeal);
    if (!hidden.empty()) {
      Report("unreadable_records",
             fmt::format("this login may not read {}. Its watchers get no events from there, and "
                         "nothing below was checked",
                         NameSome(hidden)),
             "grant it the right to read, or run `doctor` with the credentials of one that has it");
    }
    co_return std::move(diagnosis_);
  }

 private:
  void Report(std::string check, std::string problem, std::string remedy) {
    diagnosis_.findings.push_back({std::move(check), std::move(problem), std::move(remedy)});
  }

  void CheckTokens(std::uint32_t epoch, std::optional<Token> seen) {
    if (IsNearEnd(epoch, kMaxEpoch)) {
      Report("epochs",
             fmt::format("the store has used {} of the {} epochs of its fencing tokens", epoch,
                         FormatCount(kMaxEpoch)),
             "each migration, restore and raise of tokens takes one, so run those sparingly");
    }
    if (!seen || EpochOf(*seen) < epoch) return;
    if (EpochOf(*seen) == epoch && diagnosis_.revision == 0) {
      diagnosis_.unchecked.emplace_back("--token: this store has no one revision to compare it to");
      return;
    }
    const Token latest = Token{epoch} << kRevisionBits | diagnosis_.revision;
    if (*seen <= latest) return;
    Report("went_back",
           fmt::format("the store has not reached the token {}, so it was wiped or restored, and "
                       "will give out tokens that it has given before",
                       *seen),
           fmt::format("run `metastore tokens raise --above {}`", *seen));
  }

  // A client that has seen the store go back says in its member record which epoch it waits for.
  void CheckWitnesses(std::uint32_t epoch, const Clients& clients) {
    std::int64_t least = epoch;
    std::string witness;
    for (const auto& [session, client] : clients) {
      const std::int64_t wanted = client.fields["leastEpoch"].AsInteger().value_or(0);
      if (wanted <= least || wanted > kMaxEpoch) continue;
      least = wanted;
      witness = LabelOf(client.fields.Dump());
    }
    if (witness.empty()) return;
    Report("went_back",
           fmt::format("{} has seen the store wiped, restored or replaced, so it takes no locks. "
                       "Clients that started later get tokens that were given before",
                       witness),
           fmt::format("run `metastore tokens raise --above {}`", LastTokenOf(least - 1)));
  }

  Future<void> CheckMove(std::shared_ptr<Session> session) {
    // A coordinator writes its member record before its marker, and the marker again before it
    // leaves. So one that is at work shows between two equal reads of the marker.
    const auto before = co_await ReadControl(session);
    const auto members = co_await ReadMembers(session);
    const auto control = co_await ReadControl(session);
    if (ErrorOf(control) == Error::kCorrupt) {
      Report("damaged_record", MessageOf(control.status()),
             "put back its value from a backup. Until then, clients refuse writes");
      co_return absl::OkStatus();
    }
    METASTORE_CO_CHECK(before);
    METASTORE_CO_CHECK(members);
    METASTORE_CO_CHECK(control);
    const Flag& flag = control->flag;
    const bool same_flag = before->flag.Serialize() == flag.Serialize();
    if (flag.pending() && same_flag && before->orphaned() && control->orphaned()) {
      Report("stuck_move",
             fmt::format("a move to {} stands at {}, and its coordinator is gone",
                         Printable(flag.target), Name(flag.phase)),
             "run `metastore migrate abort`, or `migrate start` again");
    }
    const Marker& marker = control->marker;
    if (marker.state != Marker::State::kProposed ||
        before->marker.Serialize() != marker.Serialize()) {
      co_return absl::OkStatus();
    }
    if (MarkerBeforeRaise(*control)) {
      // Any member ends a raise that has stalled, unless it is of release 0.1.0.
      const auto ends_it = [](const Member& member) { return member.capabilities.has_value(); };
      if (std::ranges::any_of(*members, ends_it)) co_return absl::OkStatus();
      Report("stuck_move", "a raise of fencing tokens was cut short",
             "run `metastore tokens raise` again");
    } else if (std::ranges::none_of(*members, &Member::is_operator)) {
      Report("stuck_move",
             fmt::format("the store takes no writes, since a move from {} into it has not ended, "
                         "and its coordinator is gone",
                         Printable(marker.source)),
             "run `metastore migrate start` on that store again, which finishes or undoes it");
    }
    co_return absl::OkStatus();
  }

  Future<void> CheckOwnRecords() {
    const std::string root(kPrivateRoot);
    const auto tree = co_await ScanTree(core_, root);
    METASTORE_CO_CHECK(tree);
    if (const auto hidden = UnreadableIn(*tree); !hidden.empty()) {
      Report("unreadable_records",
             fmt::format("this login may not read the library's own {}", NameSome(hidden)),
             fmt::format("let every client's login read {} and all below it", kPrivateRoot));
    }
    std::vector<std::pair<std::string, Future<std::optional<Record>>>> reads;
    for (const auto& [path, node] : *tree) {
      if (node.stat && FormatOf(path) != OwnFormat::kUnchecked) {
        reads.emplace_back(path, core_->Get(path));
      }
    }
    std::vector<std::string> damaged;
    for (auto& [path, read] : reads) {
      const auto record = co_await read;
      METASTORE_CO_CHECK(record);
      if (*record && !IsLegible(FormatOf(path), (*record)->value)) damaged.push_back(path);
    }
    if (damaged.empty()) co_return absl::OkStatus();
    Report("damaged_record", "this release cannot read the library's own " + NameSome(damaged),
           "if a later release wrote them, use that. Otherwise put back their values from a "
           "backup, with the store's own tools");
    co_return absl::OkStatus();
  }

  void CheckSequences(const RecordTree& tree) {
    const std::int64_t end = core_->traits().max_sequence;
    for (const auto& [path, node] : tree) {
      if (node.next_sequence <= 0 || !IsNearEnd(node.next_sequence, end)) continue;
      Report("sequence",
             fmt::format("{} has used {} of its {} sequence numbers. At their end, sequential "
                         "puts and queued locks fail there",
                         Quote(path), FormatCount(node.next_sequence), FormatCount(end)),
             "delete that path while no one uses it, and its sequence starts again");
    }
  }

  void CheckSessions(const RecordTree& tree) {
    const Traits& traits = core_->traits();
    if (traits.max_ephemeral_bytes == 0) return;
    std::map<SessionId, std::size_t> bytes;
    for (const auto& [path, node] : tree) {
      if (node.stat && node.stat->ephemeral) {
        bytes[node.stat->session] += path.size() + traits.ephemeral_overhead;
      }
    }
    for (const auto& [session, used] : bytes) {
      if (!IsNearEnd(used, traits.max_ephemeral_bytes)) continue;
      Report("large_session",
             fmt::format("the ephemeral paths of the session {:016x} add up to {} bytes. A server "
                         "cannot restart after it has ended a session with more than {}",
                         session, FormatCount(used), FormatCount(traits.max_ephemeral_bytes)),
             "have its client delete some before it ends, and spread them over more sessions; "
             "`metastore clients` names it");
    }
  }

  const std::shared_ptr<StoreCore> core_;
  Diagnosis diagnosis_;
};

Future<Diagnosis> RunCheckup(std::shared_ptr<StoreCore> core, std::optional<Token> seen) {
  Checkup checkup(std::move(core));
  co_return co_await checkup.Run(seen);
}

}  // namespace

Future<Diagnosis> Examine(const Store& store, std::optional<Token> seen) {
  const auto& core = StoreAccess::CoreOf(store);
  return core->Run([core, seen] { return RunCheckup(core, seen); });
}

}  // namespace metastore::internal
