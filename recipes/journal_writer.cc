#include "recipes/journal_writer.h"

#include <fmt/core.h>

#include <algorithm>
#include <limits>

#include "core/text.h"
#include "recipes/common.h"

namespace metastore::internal {
namespace {

// With these, an entry's header stays within what kMaxJournalValueBytes leaves for it.
constexpr std::size_t kMaxBatchValues = 1000;
constexpr std::size_t kMaxBatchBytes = 256 << 10;
// After this long, others may have gone on so far that a put would only make a stray.
constexpr Duration kTailGoesStale = milliseconds(200);

// Whether `writer` wrote the entry `number`, going by `later`, which is that entry or one after it.
// The writer has written nothing since. Nullopt if too many others have.
std::optional<bool> WasWrittenBy(std::uint64_t writer, std::uint64_t number,
                                 const JournalEntry& later) {
  const auto found = std::ranges::find(later.writers, writer, &JournalEntry::Writer::id);
  if (found != later.writers.end()) return found->entry == number;
  // Writers are dropped oldest first, so the list still has all who wrote since its first did.
  const bool complete = later.writers.size() < JournalEntry::kMaxWriters;
  if (complete || later.writers.front().entry <= number) return false;
  return std::nullopt;
}

}  // namespace

Future<std::uint64_t> JournalWriter::Append(std::string value, AppendGuard guard) {
  AssertOnLoop(loop());
  waiting_.push_back({std::move(value), std::move(guard), core().DeadlineFor(), {}});
  Future<std::uint64_t> position = waiting_.back().position.future();
  if (!serving_) Serve();
  return position;
}

Background JournalWriter::Serve() {
  const auto self = shared_from_this();
  serving_ = true;
  while (!waiting_.empty()) {
    Batch batch = TakeBatch();
    absl::Status status = co_await WriteBatch(batch);
    if (!status.ok()) tail_seen_.reset();
    if (!status.ok() && batch.in_doubt) {
      id_ = 0;
      status = Unsettled(fmt::format("the append to {} may have been stored at position {}",
                                     Quote(records_->path()), batch.entry.first),
                         status);
    }
    for (std::size_t i = 0; i < batch.positions.size(); ++i) {
      batch.positions[i].Set(status.ok() ? Result<std::uint64_t>(batch.entry.first + i) : status);
    }
  }
  serving_ = false;
}

JournalWriter::Batch JournalWriter::TakeBatch() {
  Batch batch;
  batch.guard = waiting_.front().guard;
  std::size_t bytes = 0;
  do {
    Waiting& next = waiting_.front();
    bytes += next.value.size();
    batch.deadline = next.deadline;
    batch.entry.values.push_back(std::move(next.value));
    batch.positions.push_back(std::move(next.position));
    waiting_.pop_front();
  } while (!waiting_.empty() && waiting_.front().guard == batch.guard &&
           batch.positions.size() < kMaxBatchValues &&
           bytes + waiting_.front().value.size() <= kMaxBatchBytes);
  return batch;
}

Future<void> JournalWriter::WriteBatch(Batch& batch) {
  if (id_ == 0) id_ = NewJournalId(loop());
  if (records_->start().journal == 0) {
    const absl::Status created = co_await records_->RaiseStart(0, 1);
    if (ErrorOf(created) == Error::kOutcomeUnknown) {
      co_return MakeError(Error::kUnavailable, "nothing was appended: " + MessageOf(created));
    }
    METASTORE_CO_CHECK(created);
  }
  while (true) {
    if (!tail_seen_ || loop().Now() - *tail_seen_ > kTailGoesStale) {
      const absl::Status found = co_await FindTail(batch.deadline);
      METASTORE_CO_CHECK(found);
    }
    PlaceAfterTail(batch.entry);
    const Result<bool> won = co_await Compete(batch);
    METASTORE_CO_CHECK(won);
    if (*won) break;
    // A rival's put at that number came first, so ours can never be more than a stray.
    batch.in_doubt = false;
    tail_seen_.reset();
    // A longer pause each time would starve this writer beside a busy one. The pause only keeps
    // the two from staying in step.
    const absl::Status slept = co_await core().Sleep(Backoff(kConflictRetry).Next(loop()));
    METASTORE_CO_CHECK(slept);
  }
  tail_ = batch.entry;
  tail_seen_ = loop().Now();
  co_return absl::OkStatus();
}

// The start is read beside the search and not after it. That saves a round trip, in which a busy
// rival would take the next number. The search begins at the known tail, since a store can be
// restored unnoticed, and an entry after a tail that is gone would follow a gap.
Future<void> JournalWriter::FindTail(Time deadline) {
  constexpr std::uint64_t kAnyPosition = std::numeric_limits<std::uint64_t>::max();
  while (true) {
    const std::uint64_t kept = records_->start().entry;
    Future<JournalStart> reading = records_->ReadStart(deadline);
    auto last = co_await records_->Search(std::max(tail_.number, kept) - 1, kAnyPosition, deadline);
    const auto start = co_await reading;
    METASTORE_CO_CHECK(start);
    METASTORE_CO_CHECK(last);
    const bool found = last->has_value();
    if (found) tail_ = **std::move(last);
    const bool empty = tail_.number == 0 && start->first == 0;
    if (empty || (found && tail_.number >= start->entry)) co_return absl::OkStatus();
    // This fails if no trim explains why the search fell short.
    const auto first = co_await records_->ReadKept(tail_.number, deadline);
    METASTORE_CO_CHECK(first);
    if (!*first) co_return records_->Missing(tail_.number);
    tail_ = **first;
  }
}

void JournalWriter::PlaceAfterTail(JournalEntry& entry) const {
  entry.number = tail_.number + 1;
  entry.journal = records_->start().journal;
  entry.first = tail_.end();
  entry.writers = tail_.writers;
  std::erase_if(entry.writers, [this](const auto& writer) { return writer.id == id_; });
  entry.writers.push_back({id_, entry.number});
  if (entry.writers.size() > JournalEntry::kMaxWriters) entry.writers.erase(entry.writers.begin());
}

// Tries for the entry's number until someone has it, and says whether that is this writer.
Future<bool> JournalWriter::Compete(Batch& batch) {
  const std::uint64_t number = batch.entry.number;
  Backoff backoff(kRequestRetry);
  while (true) {
    const Result<Written> written = co_await Create(batch);
    if (written.ok() || ErrorOf(written) == Error::kOutcomeUnknown) batch.in_doubt = true;
    const bool taken = ErrorOf(written) == Error::kBadVersion;
    if (!batch.in_doubt && taken) co_return false;
    if (!batch.in_doubt) co_return written.status();
    if (written.ok()) {
      Future<void> checking = CheckFollowsNoGap(batch);
      const auto start = co_await records_->ReadStart(batch.deadline);
      const absl::Status follows = co_await checking;
      METASTORE_CO_CHECK(start);
      METASTORE_CO_CHECK(follows);
      if (start->entry <= number) co_return true;
    }

    // The reply was lost, or the number is trimmed: before our put, or just after it.
    const auto kept = co_await records_->ReadKept(number, batch.deadline);
    METASTORE_CO_CHECK(kept);
    if (*kept) {
      if ((*kept)->number > number) {
        core().Submit(WriteCall(Write::Delete(records_->EntryPath(number)))).Detach();
      }
      if (const std::optional<bool> ours = WasWrittenBy(id_, number, **kept)) co_return *ours;
      co_return MakeError(Error::kOutcomeUnknown, "it was trimmed before that could be checked");
    }
    // The put may still land, but then the same put again is refused, so only one can count.
    if (written.ok() || taken) co_return records_->Missing(number);
    if (ErrorOf(written) != Error::kOutcomeUnknown) co_return written.status();
    const absl::Status slept = co_await core().Sleep(backoff.Next(loop()));
    METASTORE_CO_CHECK(slept);
  }
}

// A store can be restored unnoticed, and then the tail that this writer knows is gone. No reader
// would get past that gap, so the entry just written is taken back and not acknowledged.
Future<void> JournalWriter::CheckFollowsNoGap(Batch& batch) {
  const std::uint64_t number = batch.entry.number;
  if (number == 1) co_return absl::OkStatus();
  const auto before = co_await records_->ReadEntries(number - 1, 1, 1, batch.deadline);
  if (!before.ok() || before->front()) co_return before.status();
  const auto start = co_await records_->ReadStart(batch.deadline);
  if (!start.ok() || start->entry >= number) co_return start.status();
  WriteCall undo(Write::Delete(records_->EntryPath(number)));
  const auto undone = co_await core().Submit(std::move(undo));
  batch.in_doubt = !undone.ok();
  co_return records_->Missing(number - 1);
}

Future<Written> JournalWriter::Create(const Batch& batch) const {
  const std::string path = records_->EntryPath(batch.entry.number);
  const PutOptions options{.if_absent = true, .timeout = batch.deadline - loop().Now()};
  absl::StatusOr<WriteCall> call = MakePut(path, batch.entry.Encode(), options);
  if (!call.ok()) return Future<Written>::Ready(call.status());
  if (const auto& [lock, token] = batch.guard; lock)
    return lock->writes().Add(*std::move(call), token);
  // In a restored store this entry could come after a gap. A lock is lost by then, and so needs no
  // such check.
  call->precondition = [records = records_] { return records->CheckHistory(); };
  return core().Submit(*std::move(call));
}

}  // namespace metastore::internal
