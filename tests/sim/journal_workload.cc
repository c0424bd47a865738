// The workload on a journal.
#include <fmt/core.h>
#include <metastore/journal.h>
#include <metastore/resource_lock.h>

#include <map>
#include <set>

#include "core/path.h"
#include "core/text.h"
#include "tests/sim/waiting_workload.h"

namespace metastore::simulation {
namespace {

using std::chrono::milliseconds;
using testing::AppliedWrite;

// Every client appends, tails and trims. The truth is the first entry that the server took at each
// number.
class JournalWorkload final : public WaitingWorkload {
 public:
  using WaitingWorkload::WaitingWorkload;

  bool Employs(Job job) const override { return job != Job::kCoordinator; }

  Future<void> Work(Actor& actor) override {
    Result<Journal> journal;
    while (actor.alive) {
      journal = co_await Journal::Open(actor.store(), "/journal");
      if (sim_.Succeeded(actor, "open the journal", journal.status())) break;
      (void)co_await sim_.Think(actor);
    }
    if (!journal.ok()) co_return absl::OkStatus();
    std::vector<Future<void>> tasks;
    if (actor.job == Job::kWriter) {
      tasks.push_back(Produce(actor, KeepAppending(actor, *journal)));
      tasks.push_back(KeepTrimming(actor, *journal));
    }
    tasks.push_back(Tail(actor, *journal));
    co_return co_await internal::AllOf(std::move(tasks));
  }

  void OnWrite(const AppliedWrite& write) override {
    if (internal::ParentOf(write.path) != kEntries) return;
    const std::size_t number = *internal::ParseNumber<std::size_t>(internal::NameOf(write.path));
    if (number > ends_.size()) return sim_.Fail(write.path + " was written after a gap");
    if (!write.record && (number == ends_.size() || ends_[number] > trimmed_)) {
      return sim_.Fail(write.path + " was deleted, though it is not trimmed");
    }
    if (number < ends_.size()) return;
    std::string_view values = write.record->value;
    internal::TakeUntil(values, '\n');
    while (!values.empty()) NoteStored(std::string(internal::TakeUntil(values, ';')) + ';');
    ends_.push_back(log_.size());
  }

  void OnCommit(const Actor& /*coordinator*/) override {
    // A write that reached the source too late to be copied was never acknowledged or read.
    while (ends_.size() > 1 &&
           !sim_.store().Read(fmt::format("{}/{:019}", kEntries, ends_.size() - 1))) {
      ends_.pop_back();
      for (; log_.size() > ends_.back(); log_.pop_back()) appends_.at(log_.back()).stored = false;
    }
    latest_of_.clear();
    latest_token_ = 0;
    for (const std::string& value : log_) {
      const Append& append = appends_.at(value);
      latest_of_[append.actor] = append.order;
      latest_token_ = std::max(latest_token_, append.token);
    }
    if (log_.size() < shown_) sim_.Fail("a migration lost records that clients had been shown");
  }

 private:
  static constexpr std::string_view kEntries = "/journal/entries";

  struct Append {
    const Actor* actor = nullptr;
    std::size_t order = 0;
    Token token = 0;
    bool stored = false;
    bool refused = false;
  };

  void NoteStored(const std::string& value) {
    Append& append = appends_.at(value);
    if (std::exchange(append.stored, true)) sim_.Fail(value + " is in the journal twice");
    if (append.refused) sim_.Fail(value + " was stored after its append had failed");
    if (append.order < std::exchange(latest_of_[append.actor], append.order)) {
      sim_.Fail(value + " was stored after a later append of its handle");
    }
    if (append.token != 0 && append.token < std::exchange(latest_token_, append.token)) {
      sim_.Fail(value + " was not fenced, though a later holder had appended");
    }
    log_.push_back(value);
  }

  Future<void> KeepAppending(Actor& actor, Journal journal) {
    while (sim_.Busy(actor)) {
      Result<ResourceLock> lock;
      if (with_leaders_ && sim_.OneIn(2)) {
        Future<ResourceLock> acquiring = LockManager(actor.store()).Acquire("/journal-leader", "");
        lock = co_await acquiring;
        sim_.Succeeded(actor, "lead", lock.status(), {Error::kLockBusy});
      }
      std::vector<Future<void>> appends;
      for (std::size_t count = 1 + sim_.Below(4); count > 0; --count) {
        appends.push_back(AppendOne(actor, journal, lock.ok() ? &*lock : nullptr));
        if (sim_.OneIn(3)) (void)co_await sim_.Sleep(actor, sim_.UpTo(milliseconds(10)));
      }
      (void)co_await internal::AllOf(std::move(appends));
      (void)co_await sim_.Think(actor);
    }
    co_return absl::OkStatus();
  }

  Future<void> AppendOne(Actor& actor, const Journal& journal, const LockHandle* lock) {
    const std::size_t order = appends_.size();
    const std::string value = fmt::format("{}#{};", actor.name(), order);
    Append& append = appends_[value] = {.actor = &actor, .order = order};
    if (lock != nullptr) append.token = lock->ValidToken().value_or(0);
    Future<std::uint64_t> appending = lock ? journal.Append(value, *lock) : journal.Append(value);
    const Result<std::uint64_t> position = co_await appending;
    if (sim_.Succeeded(actor, "append " + value, position.status(),
                       {Error::kFenced, Error::kUnsupported})) {
      Expect(*position, value, "was acknowledged");
    } else if (ErrorOf(position) != Error::kOutcomeUnknown) {
      append.refused = true;
      if (append.stored) sim_.Fail(value + " was stored, and its append failed");
    }
    co_return absl::OkStatus();
  }

  void Expect(std::uint64_t position, const std::string& value, std::string_view how) {
    shown_ = std::max(shown_, position + 1);
    const std::string truth = position < log_.size() ? log_[position] : "nothing";
    if (truth == value) return;
    sim_.Fail(
        fmt::format("{} {} at position {}, where the journal has {}", value, how, position, truth));
  }

  Future<void> KeepTrimming(Actor& actor, Journal journal) {
    while (trims_ && sim_.Busy(actor)) {
      const std::uint64_t before = sim_.OneIn(2) ? shown_ : sim_.Below(shown_ + 1);
      trimmed_ = std::max(trimmed_, before);
      const absl::Status status = co_await journal.Trim(before);
      if (sim_.Succeeded(actor, fmt::format("trim {}", before), status)) {
        surely_trimmed_ = std::max(surely_trimmed_, before);
      }
      (void)co_await sim_.Think(actor);
    }
    co_return absl::OkStatus();
  }

  Future<void> Tail(Actor& actor, Journal journal) {
    std::uint64_t next = 0;
    const std::function<bool()> has_all = [&] { return !Producing() && next >= log_.size(); };
    const std::function read = [&](WaitOptions options, std::stop_token cancel) {
      return journal.Read(next, options, std::move(cancel));
    };
    while (sim_.Busy(actor) || (actor.alive && !has_all())) {
      const bool gone = next < surely_trimmed_;
      Future<std::vector<JournalRecord>> reading = Await(actor, read, has_all);
      const auto records = co_await reading;
      if (sim_.Succeeded(actor, fmt::format("read {}", next), records.status(),
                         {Error::kNotFound, Error::kCancelled})) {
        if (gone) sim_.Fail(fmt::format("position {} was read after it was trimmed", next));
        for (const JournalRecord& record : *records) {
          if (record.position != next++) sim_.Fail(actor.name() + " was given a gap");
          Expect(record.position, record.value, "was read");
        }
      } else if (ErrorOf(records) == Error::kNotFound) {
        if (next >= trimmed_)
          sim_.Fail(fmt::format("position {} was wrongly called trimmed", next));
        const std::uint64_t end = shown_;
        const auto bounds = co_await journal.Bounds();
        if (sim_.Succeeded(actor, "bounds", bounds.status())) {
          if (bounds->first <= next || bounds->end < end) sim_.Fail("the bounds are out of date");
          next = bounds->first;
        }
      }
      if (sim_.OneIn(2)) (void)co_await sim_.Think(actor);
    }
    co_return absl::OkStatus();
  }

  const bool trims_ = !sim_.OneIn(4);
  const bool with_leaders_ = sim_.OneIn(3);
  std::vector<std::string> log_;
  // By number, the position at which each entry ends.
  std::vector<std::uint64_t> ends_ = {0};
  std::map<std::string, Append> appends_;
  std::map<const Actor*, std::size_t> latest_of_;
  Token latest_token_ = 0;
  // Clients have seen the positions below this.
  std::uint64_t shown_ = 0;
  // The highest trim that has begun, and that has succeeded.
  std::uint64_t trimmed_ = 0;
  std::uint64_t surely_trimmed_ = 0;
};

}  // namespace

std::unique_ptr<Workload> Journals(Simulation& sim) {
  return std::make_unique<JournalWorkload>(sim);
}

}  // namespace metastore::simulation
