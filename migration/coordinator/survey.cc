#include "migration/coordinator/survey.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <utility>

#include "core/continuity.h"
#include "core/dispatcher.h"
#include "core/path.h"
#include "core/text.h"
#include "migration/coordinator/counters.h"

namespace metastore::internal {
namespace {

constexpr std::size_t kMostObstacles = 10'000;
constexpr std::size_t kMostBranches = 2000;
constexpr std::ptrdiff_t kListsAtOnce = 5000;

// The sessions whose ephemeral records will be copied by their clients.
Future<std::set<SessionId>> ParticipatingSessions(std::shared_ptr<Session> source) {
  std::set<SessionId> sessions;
  const auto members = co_await ReadMembers(source);
  METASTORE_CO_CHECK(members);
  for (const Member& member : *members) sessions.insert(member.session);
  const PageHandler collect = [&](const std::vector<Entry>& page) {
    for (const Entry& entry : page) sessions.insert(entry.record.stat.session);
    return Succeeded();
  };
  const std::string brokers = kPulsarParticipants;
  const absl::Status scanned = co_await source->Scan(brokers, ScanOptions(), collect);
  METASTORE_CO_CHECK(scanned);
  co_return sessions;
}

class Surveyor {
 public:
  explicit Surveyor(Prospect prospect) : prospect_(std::move(prospect)) {
    if (!prospect_.target) return;
    target_ = prospect_.target->traits();
    witness_ = MemberPath(prospect_.target->id());
  }

  Future<Survey> Run(Checkpoint checkpoint) {
    const PageHandler examine = [&](std::vector<Entry> page) {
      for (Entry& entry : page) {
        NoteAccessList(entry);
        Examine(entry);
      }
      return Future<void>::Ready(checkpoint(Activity::kPlanning, survey_.demands.records));
    };
    // Excluded subtrees are read too, to find the names that match nothing.
    ScanOptions options;
    options.census = true;
    options.acls = selection().minds_acls();
    absl::Status status = co_await prospect_.source->Scan("/", options, examine);
    METASTORE_CO_CHECK(status);
    if (target_is_inside_) {
      survey_.plan.blockers.emplace_back(
          "the target lies inside the source; choose a target beside it");
      co_return survey_;
    }
    status = co_await ExamineRoot();
    if (status.ok()) status = co_await ExamineAccessLists(checkpoint);
    if (status.ok()) status = co_await ExamineEphemerals();
    METASTORE_CO_CHECK(status);
    Report();
    co_return survey_;
  }

 private:
  // Records that share one fault.
  struct Findings {
    std::string_view remedy;
    std::size_t count = 0;
    std::vector<std::string> examples;
  };

  const Selection& selection() const { return *prospect_.selection; }

  void Add(std::string_view path, const Obstacle& obstacle) {
    Findings& findings = findings_[obstacle.fault];
    findings.remedy = obstacle.remedy;
    if (++findings.count <= kMostExamples) findings.examples.push_back(Quote(path));
    if (survey_.plan.obstacles.size() == kMostObstacles) return;
    survey_.plan.obstacles.push_back(fmt::format("{}: {}", Printable(path), obstacle.fault));
  }

  // A list is no obstacle by itself if the target can be given it.
  void NoteAccessList(Entry& entry) {
    if (!target_.access_lists || !std::exchange(entry.restricted, false)) return;
    if (entry.unreadable || !selection().Takes(entry.path)) return;
    std::shared_ptr<ListCopier>& lists = survey_.demands.lists;
    if (!lists) lists = std::make_shared<ListCopier>(prospect_.source, prospect_.target);
    restricted_.push_back(entry.path);
  }

  Future<void> ExamineAccessLists(Checkpoint checkpoint) {
    const std::shared_ptr<ListCopier> lists = survey_.demands.lists;
    if (!lists) co_return absl::OkStatus();
    survey_.plan.notes.emplace_back(
        "records keep their access lists, so clients need the same logins in the target");
    if (prospect_.sealed) co_return absl::OkStatus();
    const ListCopier::ObstacleHandler add = std::bind_front(&Surveyor::Add, this);
    absl::Status status;
    do {
      const auto first = restricted_.end() - std::min(std::ssize(restricted_), kListsAtOnce);
      std::vector<std::string> some(first, restricted_.end());
      restricted_.erase(first, restricted_.end());
      status = co_await lists->Vet(std::move(some), add);
      if (status.ok()) status = checkpoint(Activity::kUnchanged, 0);
    } while (status.ok() && !restricted_.empty());
    co_return status;
  }

  void Examine(const Entry& entry) {
    if (!IsData(entry.path)) return;
    const Stat& stat = entry.record.stat;
    if (!witness_.empty() && entry.path.ends_with(witness_)) target_is_inside_ = true;
    if (entry.path == "/") ExamineCounter(entry);
    if (const std::string* name = selection().exclusions().Find(entry.path)) {
      matched_.insert(*name);
      if (stat.ephemeral && ValidatePath(entry.path).ok()) ephemerals_.push_back(entry.path);
      return;
    }
    NoteInnerRoot(entry);
    if (!selection().Takes(entry.path)) return;
    if (const auto obstacle = selection().ObstacleOf(entry)) Add(entry.path, *obstacle);
    if (entry.path == "/" || entry.unreadable) return;

    Demands& demands = survey_.demands;
    demands.bytes += entry.path.size() + entry.record.value.size();
    demands.records += stat.ephemeral ? 0 : 1;
    if (!ValidatePath(entry.path).ok()) return;
    if (stat.ephemeral) return ephemerals_.push_back(entry.path);
    demands.largest_value = std::max(demands.largest_value, entry.record.value.size());
    demands.highest_version = std::max(demands.highest_version, stat.version.number());
    if (demands.branches.size() < kMostBranches) {
      demands.branches.insert(entry.path.substr(0, entry.path.find('/', 1)));
    }
    if (stat.null_value && !target_.null_values) ++emptied_;
    ExamineCounter(entry);
  }

  void ExamineCounter(const Entry& entry) {
    if (entry.next_sequence > target_.max_sequence) {
      return Add(entry.path, {fmt::format("its sequence is past {}, where the target's end",
                                          FormatCount(target_.max_sequence)),
                              "choose another kind of target, or --exclude it"});
    }
    if (!target_.steps_sequences) return;
    survey_.demands.sequence_numbers += entry.next_sequence;
    if (entry.next_sequence <= kLargeCounter || prospect_.options.large_counters) return;
    Add(entry.path, {fmt::format("its sequence is past {}, and the target must count up to it",
                                 FormatCount(kLargeCounter)),
                     "pass --large-counters to wait for that, or --exclude it"});
  }

  void NoteInnerRoot(const Entry& entry) {
    const std::optional<std::string_view> root = InnerRootOf(entry.path);
    if (!root || !ValidatePath(*root).ok()) return;
    std::uint32_t& epoch = survey_.inner_roots[std::string(*root)];
    if (entry.path.substr(root->size()) != kMarkerPath) return;
    const absl::StatusOr<Marker> marker = Marker::Parse(entry.record.value);
    if (marker.ok() && marker->state != Marker::State::kProposed && marker->epoch < kMaxEpoch) {
      epoch = marker->epoch;
    } else {
      Add(entry.path, {"the store above it is being filled, or its tokens cannot be raised",
                       "--exclude that store's root"});
    }
  }

  Future<void> ExamineRoot() {
    if (!prospect_.target || !selection().Takes("/") || prospect_.replaces_root) {
      co_return absl::OkStatus();
    }
    const std::string root = "/";
    const auto ours = co_await retrying::Read(prospect_.source, root);
    // The census has named it.
    if (ErrorOf(ours) == Error::kPermissionDenied) co_return absl::OkStatus();
    METASTORE_CO_CHECK(ours);
    if (!*ours || (*ours)->value.empty()) co_return absl::OkStatus();
    const auto theirs = co_await retrying::Read(prospect_.target, root);
    METASTORE_CO_CHECK(theirs);
    if (*theirs && !(*theirs)->value.empty() && (*theirs)->value != (*ours)->value) {
      Add(root, {"the target's root has another value of its own",
                 "empty that, or pass --exclude / to leave the source's behind"});
    }
    co_return absl::OkStatus();
  }

  Future<void> ExamineEphemerals() {
    // Members are listed on both sides of the reads, since clients come and go meanwhile.
    auto sessions = co_await ParticipatingSessions(prospect_.source);
    METASTORE_CO_CHECK(sessions);
    const auto records = co_await retrying::ReadAll(prospect_.source, ephemerals_);
    METASTORE_CO_CHECK(records);
    auto later = co_await ParticipatingSessions(prospect_.source);
    METASTORE_CO_CHECK(later);
    sessions->merge(*later);

    std::map<SessionId, std::size_t> bytes;
    for (std::size_t i = 0; i < ephemerals_.size(); ++i) {
      const std::string& path = ephemerals_[i];
      const std::optional<Record>& record = (*records)[i];
      if (!record || !record->stat.ephemeral) continue;
      const bool takes_part = sessions->contains(record->stat.session);
      if (!selection().Takes(path)) {
        if (!takes_part) continue;
        Add(path, {"it is excluded, but its owner would take it along, and so split a lock",
                   "release it, or do not exclude it"});
      } else if (const auto root = InnerRootOf(path)) {
        if (ParentOf(path).substr(root->size()) != kMembersPath) continue;
        Add(*root, {LabelOf(record->value) + " is opened by this inner root, and cannot follow",
                    "stop that client, or --exclude its root"});
      } else if (!takes_part) {
        Add(path, {"it is ephemeral, and its owner does not take part",
                   "stop that client, or --exclude it"});
      }
      const std::size_t total = bytes[record->stat.session] +=
          path.size() + target_.ephemeral_overhead;
      if (target_.max_ephemeral_bytes == 0 || total <= target_.max_ephemeral_bytes) continue;
      Add(path, {fmt::format("in the target one session's ephemeral paths may add up to {} bytes, "
                             "which leaves no room for it",
                             FormatCount(target_.max_ephemeral_bytes)),
                 "spread them over more clients"});
    }
    co_return absl::OkStatus();
  }

  void Report() {
    MigrationPlan& plan = survey_.plan;
    plan.records = survey_.demands.records;
    plan.bytes = survey_.demands.bytes;
    plan.excluded = selection().exclusions().names();
    std::sort(plan.obstacles.begin(), plan.obstacles.end());
    for (const auto& [fault, findings] : findings_) {
      plan.blockers.push_back(fmt::format(
          "{}: {}; {}", Enumerate(findings.examples, findings.count), fault, findings.remedy));
    }
    for (const std::string& name : plan.excluded) {
      // On the way back, a name may be meant for what the target holds.
      if (prospect_.options.replace || matched_.contains(*selection().exclusions().Find(name)))
        continue;
      plan.notes.push_back(fmt::format("the source holds nothing at the excluded {}", Quote(name)));
    }
    if (plan.bytes == 0 && matched_.empty()) {
      plan.notes.emplace_back("the source holds no records; check its URL if it should");
    }
    if (emptied_ == 0 || !prospect_.target) return;
    plan.notes.push_back(fmt::format(
        "records that hold null will hold an empty value, as the target has no null: {} of them",
        FormatCount(emptied_)));
  }

  const Prospect prospect_;
  Traits target_;
  // The coordinator's member record in the target.
  std::string witness_;

  Survey survey_;
  std::map<std::string, Findings> findings_;
  std::set<std::string> matched_;
  std::vector<std::string> ephemerals_;
  std::vector<std::string> restricted_;
  std::uint64_t emptied_ = 0;
  bool target_is_inside_ = false;
};

}  // namespace

Future<Survey> SurveySource(Prospect prospect, Checkpoint checkpoint) {
  Surveyor surveyor(std::move(prospect));
  Future<Survey> surveying = surveyor.Run(std::move(checkpoint));
  co_return co_await surveying;
}

}  // namespace metastore::internal
