#include "backends/zookeeper/batch.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "core/path.h"
#include "core/text.h"

namespace metastore::internal::zk {
namespace {

bool Matches(const std::optional<Version>& version, const NodeStat& stat) {
  return !version || version->number() == ToVersion(stat.version).number();
}

absl::Status Fenced(const Write& write) {
  return MakeError(Error::kFenced, fmt::format("{} is guarded by {}, which is gone or has changed",
                                               Quote(write.path), Quote(write.guard->path)));
}

}  // namespace

Batch::Batch(std::span<const Write* const> writes, const Chroot& chroot, Setting setting)
    : setting_(std::move(setting)),
      chroot_size_(chroot.size()),
      results_(writes.size()),
      limit_(writes.size()) {
  items_.reserve(writes.size());
  open_.reserve(writes.size());
  for (std::size_t i = 0; i < writes.size(); ++i) {
    const Write& write = *writes[i];
    Item& item = items_.emplace_back(
        write, write.sequential ? chroot.PrefixToServer(write.path) : chroot.ToServer(write.path));
    if (chroot.IsSystem(write.path)) {
      Fail(item, BelongsToZooKeeper(write.path));
      continue;
    }
    if (write.guard) item.guard = chroot.ToServer(write.guard->path);
    item.expect_absent = item.path != "/" && (write.ephemeral || setting_.expect_absent);
    // How to bind a record to this session depends on who owns it now.
    item.in_question = (write.ephemeral && write.if_version) ||
                       (write.sequential && setting_.check_sequences) ||
                       !ServerCanCompare(write.if_version) ||
                       (write.guard && !ServerCanCompare(write.guard->version));
    open_.push_back(i);
  }

  // Deletes go children first, and then puts go parents first, so that each helps the next.
  const auto rank = [this](std::size_t index) {
    const Item& item = items_[index];
    return item.write->remove ? -item.depth : item.depth;
  };
  const auto earlier = [&](std::size_t a, std::size_t b) { return rank(a) < rank(b); };
  if (!std::is_sorted(open_.begin(), open_.end(), earlier)) {
    std::stable_sort(open_.begin(), open_.end(), earlier);
  }
}

std::vector<std::string> Batch::Questions() const {
  std::unordered_set<std::string_view> ancestors;
  std::unordered_set<std::string_view> guards;
  std::vector<std::string> paths;
  for (const std::size_t index : open_) {
    const Item& item = items_[index];
    if (!item.in_question) continue;
    if (!item.write->sequential) paths.push_back(item.path);
    if (item.write->guard && guards.insert(item.guard).second) paths.push_back(item.guard);
    if (!MayCreate(*item.write)) continue;
    if (item.write->sequential && ParentOf(item.path) == "/") paths.emplace_back("/");
    for (auto above = ParentOf(item.path); above != "/" && ancestors.insert(above).second;
         above = ParentOf(above)) {
      paths.emplace_back(above);
    }
  }
  return paths;
}

void Batch::Learn(const std::vector<std::string>& paths, const std::vector<Node>& nodes) {
  seen_.reserve(paths.size());
  for (std::size_t i = 0; i < paths.size(); ++i) {
    if (nodes[i].code == Code::kOk) {
      seen_[paths[i]] = nodes[i].stat;
    } else if (nodes[i].code == Code::kNoNode) {
      seen_[paths[i]] = std::nullopt;
    } else {
      seen_.erase(paths[i]);  // unreadable, yet perhaps writable
    }
  }
  for (const std::size_t index : open_) {
    Item& item = items_[index];
    if (!std::exchange(item.in_question, false)) continue;
    if (const absl::Status refusal = Refusal(item); !refusal.ok()) Fail(item, refusal);
  }
  DropSettled();
}

const Sighting* Batch::Seen(std::string_view path) const {
  if (seen_.empty()) return nullptr;
  const auto found = seen_.find(std::string(path));
  return found == seen_.end() ? nullptr : &found->second;
}

bool Batch::SeenAbsent(std::string_view path) const {
  const Sighting* seen = Seen(path);
  return seen != nullptr && !seen->has_value();
}

// Why the write cannot apply to the records that were just read.
absl::Status Batch::Refusal(const Item& item) const {
  const Write& write = *item.write;
  if (write.guard) {
    const Sighting* guard = Seen(item.guard);
    // Unless it is known to hold, only the server can tell which error comes first.
    if (guard == nullptr && ServerCanCompare(write.guard->version)) return absl::OkStatus();
    if (guard == nullptr || !*guard || !Matches(write.guard->version, **guard))
      return Fenced(write);
    if (!ServerCanCompare(write.guard->version)) return AtLastVersion(write.guard->path);
  }
  const Sighting* parent = MayCreate(write) ? Seen(ParentOf(item.path)) : nullptr;
  if (parent != nullptr && *parent && (*parent)->owner != 0) {
    return ToStatus(Code::kNoChildrenForEphemerals, write.path);
  }
  if (write.sequential && parent != nullptr && *parent &&
      NextSequenceOf(**parent) >= kEndOfSequence) {
    return SequenceFull(write);
  }
  const Sighting* seen = write.sequential ? nullptr : Seen(item.path);
  if (seen == nullptr) {
    return ToStatus(ServerCanCompare(write.if_version) ? Code::kOk : Code::kBadVersion, write.path);
  }
  if (!*seen) return MayCreate(write) ? absl::OkStatus() : Missing(write);
  if (write.if_absent) return ToStatus(Code::kNodeExists, write.path);
  if (!Matches(write.if_version, **seen)) return ToStatus(Code::kBadVersion, write.path);
  if (!ServerCanCompare(write.if_version)) return AtLastVersion(write.path);
  if ((write.remove || write.ephemeral) && (*seen)->children > 0) {
    return ToStatus(Code::kNotEmpty, write.path);
  }
  if (write.if_next_sequence && *write.if_next_sequence != NextSequenceOf(**seen)) {
    return ToStatus(Code::kBadVersion, write.path);
  }
  return absl::OkStatus();
}

bool Batch::AllowForAcls(std::size_t bytes) {
  return std::exchange(setting_.acl_bytes, std::max(setting_.acl_bytes, bytes)) < bytes;
}

std::vector<Op>& Batch::Plan(std::size_t budget) {
  ops_.clear();
  roles_.clear();
  creating_.clear();
  checked_ = nullptr;
  planned_ = 0;
  bytes_ = kRequestFraming;
  budget_ = budget - std::min(budget, Op().bytes() + setting_.stamp.size());
  const std::size_t limit = std::min(open_.size(), std::exchange(cut_, {}).value_or(limit_));
  ops_.reserve(limit + 1);
  roles_.reserve(limit + 1);
  for (bool room = true; room && planned_ < limit; ++planned_) {
    const std::size_t steps_before = ops_.size();
    room = PlanItem(open_[planned_]);
    if (ops_.size() == steps_before) break;
  }

  // A create's reply has a Stat only if it is alone. A set's has the zxid that all steps share.
  bool creates = false;
  for (std::size_t i = 0; i < ops_.size(); ++i) {
    if (ops_[i].kind == Op::Kind::kSet) return ops_;
    creates = creates || (ops_[i].kind == Op::Kind::kCreate && roles_[i].role == Role::kWrite);
  }
  if (!creates || ops_.size() == 1) return ops_;
  if (planned_ == 1 && roles_.front().role == Role::kParent) {
    DropLastStep();  // it follows its parents alone, so that the stamp itself needs no stamp
  } else {
    Add({.kind = Op::Kind::kSet, .path = setting_.stamp}, Role::kStamp, open_.front());
  }
  return ops_;
}

// Adds as much of the item as fits. False if that is not all of it.
bool Batch::PlanItem(std::size_t index) {
  const Item& item = items_[index];
  WriteSteps own =
      StepsFor(*item.write, item.path, Seen(item.path), item.expect_absent, setting_.session);
  // An earlier write of the plan makes this record, as its parent.
  if (!creating_.empty() && !item.write->sequential && creating_.contains(item.path)) return false;
  const std::size_t own_bytes = (item.write->if_next_sequence ? 3 : 1) * own.back().bytes() +
                                setting_.acl_bytes + 2 * Op().bytes() + item.path.size() +
                                item.guard.size();
  if (!ops_.empty() && bytes_ + own_bytes > budget_) return false;

  if (const auto& guard = item.write->guard) {
    if (checked_ == nullptr || checked_->guard != item.guard ||
        checked_->write->guard->version != guard->version) {
      Add({.kind = Op::Kind::kCheck, .path = item.guard, .version = Expecting(guard->version)},
          Role::kGuard, index);
    }
    checked_ = &item;
  }
  if (const auto& next = item.write->if_next_sequence) {
    // No operation compares a sequence. So draw a number, and delete the child by its expected
    // name.
    const std::string probe = JoinPath(item.path, "probe-");
    Add({.kind = Op::Kind::kCreate, .path = probe, .sequential = true}, Role::kProbe, index);
    Add({.kind = Op::Kind::kDelete, .path = SequentialPath(probe, *next)}, Role::kProbe, index);
  }
  if (own.front().kind == Op::Kind::kCreate) {
    std::vector<std::string_view> missing;
    for (auto above = ParentOf(item.path); SeenAbsent(above) && !creating_.contains(above);
         above = ParentOf(above)) {
      missing.push_back(above);
    }
    for (; !missing.empty(); missing.pop_back()) {
      Add({.kind = Op::Kind::kCreate, .path = std::string(missing.back())}, Role::kParent, index);
      creating_.insert(missing.back());
      // The next parent is no larger than the write would be without its value.
      if (bytes_ + own_bytes - (missing.size() > 1 ? item.write->value.size() : 0) > budget_) {
        return false;
      }
    }
    if (!item.write->sequential && SeenAbsent(item.path)) creating_.insert(item.path);
  }
  for (Op& op : own) Add(std::move(op), Role::kWrite, index);
  if (checked_ != nullptr && checked_->guard == item.path) checked_ = nullptr;
  return true;
}

void Batch::Add(Op op, Role role, std::size_t item) {
  bytes_ += op.bytes() + (op.kind == Op::Kind::kCreate ? setting_.acl_bytes : 0);
  ops_.push_back(std::move(op));
  roles_.push_back({role, item});
}

bool Batch::plan_can_shrink() const {
  const auto is_parent = [](const Step& step) { return step.role == Role::kParent; };
  const auto is_write = [](const Step& step) { return step.role == Role::kWrite; };
  const auto parents = std::ranges::count_if(roles_, is_parent);
  return planned_ > 1 || parents + (std::ranges::any_of(roles_, is_write) ? 1 : 0) > 1;
}

void Batch::DropLastStep() {
  bytes_ -= ops_.back().bytes() + setting_.acl_bytes;
  ops_.pop_back();
  roles_.pop_back();
}

Batch::Chore Batch::Digest(Verdict verdict) {
  Chore chore;
  if (verdict.code == Code::kOk) {
    OnCommitted(std::move(verdict.results));
  } else if (IsAboutSession(verdict.code)) {
    FailRest(ToStatus(verdict.code, "/"));
  } else {
    chore = OnRefused(verdict);
  }
  DropSettled();
  return chore;
}

void Batch::OnCommitted(std::vector<OpResult> results) {
  failures_in_a_row_ = 0;
  limit_ = std::min(2 * limit_, items_.size());
  for (std::size_t i = 0; i < ops_.size(); ++i) {
    const Op& op = ops_[i];
    if (op.kind != Op::Kind::kCheck && !seen_.empty()) seen_.erase(op.path);
    Item& item = items_[roles_[i].item];
    const Write& write = *item.write;
    if (roles_[i].role == Role::kParent) item.made_parents.push_back(op.path);
    if (roles_[i].role != Role::kWrite || (op.kind == Op::Kind::kDelete && !write.remove)) continue;

    if (!item.undoing.ok()) {
      Settle(item) = item.undoing;
      continue;
    }
    if (write.sequential && !HasOwnNumber(results[i].numbered_path, item.path)) {
      UndoCreate(item, std::move(results[i].numbered_path));
      continue;
    }
    NodeStat& stat = results[i].stat;
    stat.null_value = op.null_value;
    if (!write.remove && write.ephemeral && stat.owner != setting_.session) {
      // The record was replaced after it was read, by one at the same version.
      item.half_done = true;
      if (write.if_version) Change(item).if_version = ToVersion(stat.version);
      seen_[item.path] = stat;
      continue;
    }
    if (IsPlainPut(write)) creations_ahead_ += op.kind == Op::Kind::kCreate ? 1 : -1;
    Written& written = Settle(item).emplace();
    written.path = write.sequential ? results[i].numbered_path.substr(chroot_size_) : write.path;
    if (!write.remove) written.stat = ToStat(stat, setting_.session);
    if (item.made_parents.empty()) continue;
    for (auto up = ParentOf(item.path); std::ranges::count(item.made_parents, up) != 0;
         up = ParentOf(up)) {
      ++written.stat.made_parents;
    }
  }
}

// The server does not refuse a create on a full sequence, and only the name shows the fault. The
// caller never learns that name, so nothing such as a place in a lock's queue comes to rest on it.
void Batch::UndoCreate(Item& item, std::string numbered_path) {
  setting_.check_sequences = true;
  item.undoing = SequenceFull(*item.write);
  item.half_done = true;
  Change(item) = Write::Delete(numbered_path.substr(chroot_size_));
  item.path = std::move(numbered_path);
  item.guard.clear();
}

Batch::Chore Batch::OnRefused(const Verdict& verdict) {
  const Code code = verdict.code;
  const auto [role, index] = roles_[verdict.culprit];
  Item& item = items_[index];
  Chore chore;
  if (role == Role::kStamp) {
    chore.restore_stamp = code == Code::kNoNode && ++item.setbacks < kMaxSetbacks;
    if (!chore.restore_stamp) FailCreates(ToStatus(code, kStampsPath), /*only_ephemeral=*/false);
    return chore;
  }
  if (DependsOnEarlier(index)) {
    // The error may be the work of a step that was rolled back. Send those without the culprit.
    cut_ = std::find(open_.begin(), open_.end(), index) - open_.begin();
  } else {
    chore = NextChore(item, role, ops_[verdict.culprit], verdict);
    if (!item.settled && ++item.setbacks >= kMaxSetbacks) {
      Fail(item, MakeError(Error::kUnavailable, Quote(item.write->path) + " keeps changing"));
    }
  }

  if (++failures_in_a_row_ > 1) limit_ = std::max<std::size_t>(planned_ / 2, 1);
  const std::size_t unsettled = planned_ - (item.settled ? 1 : 0);
  if (unsettled > 1 && ShowsInRead(code)) {
    for (std::size_t i = 0; i < planned_; ++i) items_[open_[i]].in_question = true;
  }
  return chore;
}

bool Batch::DependsOnEarlier(std::size_t item) const {
  const Item& later = items_[item];
  for (std::size_t i = 0; open_[i] != item; ++i) {
    const Item& earlier = items_[open_[i]];
    // A sequential put's path is only the start of a name.
    if (!later.write->sequential && IsWithin(earlier.path, later.path)) return true;
    if (earlier.write->sequential) continue;
    if (earlier.path == later.guard || IsWithin(later.path, earlier.path)) return true;
  }
  return false;
}

// Fails the culprit if the verdict is its own answer, and otherwise corrects the guess behind `op`.
Batch::Chore Batch::NextChore(Item& item, Role role, const Op& op, const Verdict& verdict) {
  const Code code = verdict.code;
  const Write& write = *item.write;
  const bool creating = op.kind == Op::Kind::kCreate;
  if (role == Role::kGuard) {
    Fail(item, ShowsInRead(code) ? Fenced(write) : ToStatus(code, write.guard->path));
  } else if (role == Role::kProbe && ShowsInRead(code)) {
    const bool absent = creating && code == Code::kNoNode;
    Fail(item, absent ? Missing(write) : ToStatus(Code::kBadVersion, write.path));
  } else if (creating &&
             (code == Code::kNoNode || (code == Code::kNodeExists && role == Role::kParent))) {
    item.in_question = true;
  } else if (code == Code::kNodeExists && write.sequential) {
    item.in_question = true;  // a full sequence repeats its names too
    return {.skip_numbers = std::int64_t{1} << std::min(item.setbacks, 10),
            .parent = std::string(ParentOf(item.path))};
  } else if (code == Code::kNoNode && !MayCreate(write)) {
    Fail(item, Missing(write));
  } else if (MayCreate(write) && !write.if_absent &&
             (code == Code::kNoNode || code == Code::kNodeExists || code == Code::kBadVersion)) {
    seen_.erase(item.path);
    item.expect_absent = code == Code::kNoNode;
    item.in_question = write.ephemeral && !item.expect_absent;
  } else if (code == Code::kNoAuth && creating && role == Role::kWrite && !MustCreate(write) &&
             Seen(item.path) == nullptr && !std::exchange(item.create_denied, true)) {
    // The server checks the right to create before it looks for the record, and a set needs none.
    item.expect_absent = false;
    item.in_question = write.ephemeral;
  } else {
    Fail(item, Blame(verdict, op, write.path));
  }
  return {};
}

Write& Batch::Change(Item& item) {
  if (!item.changed) item.changed = std::make_unique<Write>(*item.write);
  item.write = item.changed.get();
  return *item.changed;
}

Result<Written>& Batch::Settle(Item& item) {
  item.settled = true;
  return results_[&item - items_.data()];
}

void Batch::Fail(Item& item, const absl::Status& error) {
  const absl::Status& cause = item.undoing.ok() ? error : item.undoing;
  Settle(item) = item.half_done ? MakeError(Error::kOutcomeUnknown, MessageOf(cause)) : cause;
}

void Batch::FailPlan(const absl::Status& error) {
  for (const Step& step : roles_) {
    const bool only_parents =
        step.role == Role::kParent && ErrorOf(error) != Error::kOutcomeUnknown;
    if (step.role == Role::kWrite || only_parents) Fail(items_[step.item], error);
  }
  DropSettled();
}

void Batch::FailCreates(const absl::Status& error, bool only_ephemeral) {
  for (std::size_t i = 0; i < ops_.size(); ++i) {
    if (ops_[i].kind != Op::Kind::kCreate || (only_ephemeral && !ops_[i].ephemeral)) continue;
    Fail(items_[roles_[i].item], error);
  }
  DropSettled();
}

void Batch::FailRest(const absl::Status& error) {
  for (const std::size_t index : std::exchange(open_, {})) Fail(items_[index], error);
}

void Batch::DropSettled() {
  std::erase_if(open_, [this](std::size_t index) { return items_[index].settled; });
}

bool Batch::expect_absent() const {
  return creations_ahead_ == 0 ? setting_.expect_absent : creations_ahead_ > 0;
}

}  // namespace metastore::internal::zk
