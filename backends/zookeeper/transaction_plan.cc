#include "backends/zookeeper/transaction_plan.h"

#include <fmt/core.h>

#include <algorithm>
#include <limits>
#include <utility>

#include "core/path.h"
#include "core/text.h"
#include "core/transaction.h"

namespace metastore::internal::zk {
namespace {

// The server does not refuse a create on a full sequence, and a transaction cannot be undone. So a
// sequence counts as full early, by more numbers than others can draw between a read and the multi.
constexpr std::int64_t kSequenceMargin = 1'000'000;

absl::Status GuardGone(const Guard& guard) {
  return MakeError(Error::kFenced,
                   fmt::format("the transaction is guarded by {}, which is gone or has changed",
                               Quote(guard.path)));
}

bool IsLastVersion(const std::optional<Version>& version) {
  return version && version->number() == std::numeric_limits<std::uint32_t>::max();
}

}  // namespace

TransactionPlan::TransactionPlan(WriteSet set, const Chroot& chroot,
                                 const Planner::Setting& setting)
    : set_(std::move(set)), chroot_(chroot), session_(setting.session) {
  targets_.reserve(set_.operations.size());
  for (const Write& write : set_.operations) {
    Target& target = targets_.emplace_back();
    target.path = chroot.PrefixToServer(write.path);
    target.expect_absent = write.ephemeral || setting.expect_absent;
    // How to bind a record to this session depends on who owns it now.
    must_read_ = must_read_ || write.sequential || (write.ephemeral && write.if_version);
  }
  if (absl::Status expressible = CheckExpressible(); !expressible.ok()) {
    Fail(std::move(expressible));
  } else if (set_.operations.empty() && !set_.guard) {
    result_ = std::vector<Written>();
  }
}

absl::Status TransactionPlan::CheckExpressible() const {
  if (const auto& guard = set_.guard; guard && !ServerCanCompare(guard->version)) {
    return IsLastVersion(guard->version) ? AtLastVersion(guard->path) : GuardGone(*guard);
  }
  for (std::size_t i = 0; i < set_.operations.size(); ++i) {
    const Write& write = set_.operations[i];
    if (chroot_.IsSystem(write.path)) return BlameOperation(i, BelongsToZooKeeper(write.path));
    if (IsLastVersion(write.if_version)) return BlameOperation(i, AtLastVersion(write.path));
    if (!ServerCanCompare(write.if_version)) {
      return BlameOperation(i, ToStatus(Code::kBadVersion, write.path));
    }
  }
  return absl::OkStatus();
}

std::vector<std::string> TransactionPlan::Questions() const {
  if (!must_read_) return {};
  std::set<std::string_view> paths;
  for (std::size_t i = 0; i < targets_.size(); ++i) {
    const Write& write = set_.operations[i];
    const std::string& path = targets_[i].path;
    if (!write.remove && !write.sequential) paths.insert(path);
    if (!MayCreate(write) && !write.if_absent) continue;
    if (write.sequential) paths.insert(ParentOf(path));
    for (auto above = ParentOf(path); above != "/"; above = ParentOf(above)) paths.insert(above);
  }
  return {paths.begin(), paths.end()};
}

void TransactionPlan::Learn(const std::vector<std::string>& paths, const std::vector<Node>& nodes) {
  must_read_ = false;
  seen_.clear();
  // A record that may not be read stays unseen. It may still be writable.
  for (std::size_t i = 0; i < paths.size(); ++i) {
    if (nodes[i].code == Code::kOk) seen_[paths[i]] = nodes[i].stat;
    if (nodes[i].code == Code::kNoNode) seen_[paths[i]] = std::nullopt;
  }
  for (std::size_t i = 0; i < targets_.size(); ++i) {
    const Write& write = set_.operations[i];
    const Sighting* seen = Seen(targets_[i].path);
    if (write.if_absent && !write.sequential && seen != nullptr && *seen && !set_.guard) {
      return Fail(BlameOperation(i, ToStatus(Code::kNodeExists, write.path)));
    }
    const Sighting* parent = write.sequential ? Seen(ParentOf(targets_[i].path)) : nullptr;
    if (parent != nullptr && *parent &&
        NextSequenceOf(**parent) >= kEndOfSequence - kSequenceMargin) {
      return Fail(BlameOperation(i, SequenceFull(write)));
    }
  }
}

const Sighting* TransactionPlan::Seen(std::string_view path) const {
  const auto found = seen_.find(path);
  return found == seen_.end() ? nullptr : &found->second;
}

bool TransactionPlan::SeenAbsent(std::string_view path) const {
  const Sighting* seen = Seen(path);
  return seen != nullptr && !seen->has_value();
}

std::vector<Op> TransactionPlan::Steps() {
  std::vector<Op> steps;
  steps.reserve(targets_.size() + 1);
  purposes_.clear();
  purposes_.reserve(targets_.size() + 1);
  creates_a_record_ = false;
  if (const auto& guard = set_.guard) {
    steps.push_back({.kind = Op::Kind::kCheck,
                     .path = chroot_.ToServer(guard->path),
                     .version = Expecting(guard->version)});
    purposes_.push_back({Role::kGuard});
  }
  std::set<std::string_view> creating;
  for (const std::size_t index : OrderOfApplication(set_.operations)) {
    AddSteps(index, creating, steps);
  }
  return steps;
}

// `creating` has the paths that earlier steps create.
void TransactionPlan::AddSteps(std::size_t index, std::set<std::string_view>& creating,
                               std::vector<Op>& steps) {
  const Write& write = set_.operations[index];
  const Target& target = targets_[index];
  const auto add = [&](Role role, Op step) {
    steps.push_back(std::move(step));
    purposes_.push_back({role, index});
  };
  if (write.check && write.if_absent) {
    // No step checks an absence. So create the record, or its highest missing ancestor, and delete
    // that again.
    std::string_view probe = target.path;
    while (SeenAbsent(ParentOf(probe))) probe = ParentOf(probe);
    add(Role::kAbsence, {.kind = Op::Kind::kCreate, .path = std::string(probe)});
    add(Role::kAbsence, {.kind = Op::Kind::kDelete, .path = std::string(probe)});
    return;
  }
  if (write.check) {
    return add(Role::kOperation, {.path = target.path, .version = Expecting(write.if_version)});
  }

  WriteSteps own = StepsFor(write, target.path, Seen(target.path), target.expect_absent, session_);
  if (own.front().kind == Op::Kind::kCreate) {
    std::vector<std::string_view> missing;
    for (auto above = ParentOf(target.path); SeenAbsent(above) && creating.insert(above).second;
         above = ParentOf(above)) {
      missing.push_back(above);
    }
    for (; !missing.empty(); missing.pop_back()) {
      add(Role::kParent, {.kind = Op::Kind::kCreate, .path = std::string(missing.back())});
    }
  }
  // If a put sets a record that was seen to be absent, it fails before any child's step is reached.
  if (!write.sequential && !write.remove && !seen_.empty()) creating.insert(target.path);
  creates_a_record_ = creates_a_record_ || own.back().kind == Op::Kind::kCreate;
  for (Op& step : own) add(Role::kOperation, std::move(step));
}

void TransactionPlan::OnCommitted(std::span<const Op> steps, std::span<OpResult> results) {
  std::vector<Written> written;
  written.reserve(targets_.size());
  for (const Write& write : set_.operations) written.push_back({write.path, Stat()});
  for (std::size_t i = 0; i < steps.size(); ++i) {
    const bool creates = steps[i].kind == Op::Kind::kCreate;
    if (purposes_[i].role != Role::kOperation || !(creates || steps[i].kind == Op::Kind::kSet)) {
      continue;
    }
    const std::size_t index = purposes_[i].operation;
    const Write& write = set_.operations[index];
    const OpResult& result = results[i];
    // The transaction has applied, although not as it should have. No other error may say that.
    if (write.sequential && !HasOwnNumber(result.numbered_path, steps[i].path)) {
      return Fail(MakeError(Error::kOutcomeUnknown, MessageOf(SequenceFull(write))));
    }
    if (write.ephemeral && result.stat.owner != session_) {
      return Fail(MakeError(Error::kOutcomeUnknown,
                            Quote(write.path) + " was replaced by another session meanwhile"));
    }
    if (write.sequential) written[index].path = result.numbered_path.substr(chroot_.size());
    written[index].stat = ToStat(result.stat, session_);
    if (IsPlainPut(write)) creations_ahead_ += creates ? 1 : -1;
  }
  result_ = std::move(written);
}

// The verdict's culprit is `step`.
Planner::Chore TransactionPlan::OnRefused(const Op& step, const Verdict& verdict) {
  const Purpose purpose = purposes_[verdict.culprit];
  if (purpose.role == Role::kGuard) {
    const Guard& guard = *set_.guard;
    Fail(ShowsInRead(verdict.code) ? GuardGone(guard) : ToStatus(verdict.code, guard.path));
    return {};
  }
  const Write& write = set_.operations[purpose.operation];
  absl::Status status = CorrectGuess(purpose, step, verdict);
  if (status.ok() && ++setbacks_ >= kMaxSetbacks + std::ssize(targets_)) {
    status = MakeError(Error::kUnavailable, Quote(write.path) + " keeps changing");
  }
  if (!status.ok()) {
    Fail(BlameOperation(purpose.operation, status));
    return {};
  }
  must_read_ = true;
  if (!step.sequential || verdict.code != Code::kNodeExists) return {};
  return {.skip_numbers = std::int64_t{1} << std::min(setbacks_, 10),
          .parent = std::string(ParentOf(step.path))};
}

// OK if the step failed on a guess, which the next read or plan corrects. Otherwise the error of
// its operation.
absl::Status TransactionPlan::CorrectGuess(Purpose purpose, const Op& step,
                                           const Verdict& verdict) {
  const Write& write = set_.operations[purpose.operation];
  Target& target = targets_[purpose.operation];
  const Code code = verdict.code;
  const bool creating = step.kind == Op::Kind::kCreate;
  const bool of_ancestor = step.path != target.path;
  if (creating && code == Code::kNoNode) return absl::OkStatus();
  if (code == Code::kNodeExists && (of_ancestor || write.sequential)) return absl::OkStatus();
  if (code == Code::kNoNode && !MayCreate(write)) return Missing(write);
  if (MayCreate(write) && !MustCreate(write) && !of_ancestor) {
    if (code == Code::kNoNode || code == Code::kNodeExists || code == Code::kBadVersion) {
      target.expect_absent = code == Code::kNoNode;
      return absl::OkStatus();
    }
    // The server checks the right to create before it looks for the record, and a set needs none.
    if (code == Code::kNoAuth && creating && !std::exchange(target.create_denied, true)) {
      target.expect_absent = false;
      return absl::OkStatus();
    }
  }
  if (purpose.role != Role::kAbsence || code == Code::kNodeExists) {
    return Blame(verdict, step, write.path);
  }
  // The record may exist all the same, which a read would show.
  if (!std::exchange(target.create_denied, true)) return absl::OkStatus();
  return Annotate(Blame(verdict, step, write.path),
                  "ZooKeeper can check an absence only by creating the record");
}

}  // namespace metastore::internal::zk
