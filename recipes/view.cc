#include "recipes/view.h"

#include <fmt/core.h>

#include <chrono>
#include <cstddef>

#include "core/path.h"
#include "recipes/common.h"

namespace metastore::internal {
namespace {

using std::chrono_literals::operator""ms;

// How many paths are read at a time.
constexpr std::size_t kWindow = 500;
constexpr ReadOptions kFresh{.fresh = true};

bool Differ(const View::RowPtr& a, const View::RowPtr& b) {
  if (!a || !b) return a != b;
  return a->bytes != b->bytes || a->outdated != b->outdated;
}

View::RowPtr RowAt(const View::Rows& rows, std::string_view path) {
  const auto found = rows.find(path);
  return found == rows.end() ? nullptr : found->second;
}

// Whether other paths may still be readable after this error.
bool IsAboutOnePath(const absl::Status& error) {
  return ErrorOf(error) == Error::kPermissionDenied;
}

}  // namespace

struct View::Subscriber {
  std::shared_ptr<Relay<std::string, RowPtr, RowPtr>> relay;
  // What the listener last saw of each row that has changed since. So a slow listener costs one
  // entry a row, however many changes it misses.
  Rows behind;
  // Rows are reported in rotation from here, so that a busy one cannot starve the rest.
  std::string cursor;
  bool awake = false;
};

std::shared_ptr<View> View::Make(const Store& store, std::string_view root, Extent extent,
                                 Decoder decoder, Generation generation) {
  return RunningWhileHeld(
      store, std::make_shared<View>(StoreAccess::CoreOf(store), root, extent, decoder, generation));
}

View::View(std::shared_ptr<StoreCore> core, std::string_view root, Extent extent, Decoder decoder,
           Generation generation)
    : core_(std::move(core)),
      root_(root),
      extent_(extent),
      decoder_(decoder),
      generation_(generation) {}

Future<void> View::Start() {
  const auto self = shared_from_this();
  const absl::Status valid = CheckUserPath(root_);
  METASTORE_CO_CHECK(valid);
  Future<void> watching =
      core_->StartWatch(root_, [this](const Event& event) { OnEvent(event); }, watch_);
  const absl::Status started = co_await std::move(watching);
  METASTORE_CO_CHECK(started);
  co_return co_await Refresh();
}

Future<void> View::Refresh() {
  Future<void> done = refreshes_.Add();
  Schedule(root_, extent_ == Extent::kSubtree);
  const absl::Status late =
      MakeError(Error::kTimeout, fmt::format("could not read {} in time", root_));
  // The slack lets a read's own timeout, which knows the cause, come first.
  const Time deadline = core_->loop()->Now() + core_->options().timeout + 100ms;
  return WithDeadline(*core_->loop(), std::move(done), deadline, late);
}

void View::Stop() {
  stopped_ = true;
  watch_.Cancel();
}

void View::OnEvent(const Event& event) {
  if (event.type == EventType::kChildrenChanged || IsPrivate(event.path)) return;
  const bool resync = event.type == EventType::kResync;
  if (extent_ == Extent::kRecord) {
    if (event.type == EventType::kDeleted && event.path == root_) root_deleted_ = true;
    if (resync || event.path == root_) Schedule(root_, false);
  } else {
    Schedule(IsWithin(event.path, root_) ? event.path : root_, resync);
  }
}

void View::Schedule(const std::string& path, bool deep) {
  stale_[path] |= deep;
  if (!following_) Follow();
}

Background View::Follow() {
  const auto self = shared_from_this();
  following_ = true;
  Backoff backoff(kReconnectRetry);
  bool failing = false;
  while (!stale_.empty() && !stopped_) {
    WaitList<> refreshes = std::exchange(refreshes_, {});
    const absl::Status status = co_await CatchUp();
    refreshes.Complete(status);
    if (status.ok()) {
      backoff.Reset();
      failing = false;
      continue;
    }
    if (!std::exchange(failing, true) && !core_->closed()) {
      core_->log().Warn(
          fmt::format("the view of {} is behind, and keeps trying: {}", root_, MessageOf(status)));
    }
    const absl::Status slept = co_await core_->Sleep(backoff.Next(*core_->loop()));
    if (!slept.ok()) break;
  }
  following_ = false;
  refreshes_.Complete(MakeError(Error::kClosed, fmt::format("the view of {} is closed", root_)));
}

// Reads all that is stale now. What it could not read is stale again afterwards.
Future<void> View::CatchUp() {
  Work work = std::exchange(stale_, {});
  // Rows that no listing leads to have probably been deleted. They are read last.
  Work unlisted;
  for (const auto& [path, deep] : work) {
    if (!deep) continue;
    for (const auto row : FindWithin(rows_, path)) unlisted.emplace(row->first, false);
  }

  absl::Status outcome;
  while (!(work.empty() && unlisted.empty()) && !stopped_) {
    if (work.empty()) work.swap(unlisted);
    Work window;
    while (!work.empty() && window.size() < kWindow) {
      unlisted.erase(work.begin()->first);
      window.insert(work.extract(work.begin()));
    }
    const absl::Status status = co_await Read(std::move(window), work);
    outcome.Update(status);
    if (!status.ok() && !IsAboutOnePath(status)) break;
  }
  work.merge(unlisted);
  for (const auto& [path, deep] : work) stale_[path] |= deep;
  co_return outcome;
}

// Publishes the records of `window` together, and adds their children to `found`.
Future<void> View::Read(Work window, Work& found) {
  const bool anew = std::exchange(root_deleted_, false);
  const std::uint64_t breaks = core_->continuity().breaks();
  std::vector<Future<std::optional<Record>>> records;
  for (const auto& [path, deep] : window) records.push_back(core_->Get(path, kFresh));

  absl::Status outcome;
  Rows changed;
  std::vector<std::pair<std::string, Future<std::vector<std::string>>>> listings;
  auto next = records.begin();
  for (const auto& [path, deep] : window) {
    Result<std::optional<Record>> record = co_await std::move(*next);
    ++next;
    if (!record.ok()) {
      outcome.Update(record.status());
      root_deleted_ |= anew;
      stale_[path] |= deep;
      continue;
    }
    const bool childless = *record && (*record)->stat.ephemeral;
    if (deep && !childless) listings.emplace_back(path, core_->Children(path, kFresh));
    changed.emplace(path, NextRow(path, *std::move(record), anew, breaks));
  }
  Publish(changed);

  for (auto& [path, listing] : listings) {
    const Result<std::vector<std::string>> names = co_await std::move(listing);
    if (!names.ok()) {
      outcome.Update(names.status());
      stale_[path] = true;
      continue;
    }
    for (const std::string& name : *names) {
      if (std::string child = JoinPath(path, name); !IsPrivate(child)) found[child] = true;
    }
  }
  co_return outcome;
}

// `anew` says that the record has been deleted since its row was made.
View::RowPtr View::NextRow(const std::string& path, std::optional<Record> record, bool anew,
                           std::uint64_t breaks) const {
  if (extent_ == Extent::kSubtree && path == root_) return nullptr;
  if (!record || IsBlank(*record)) {
    return extent_ == Extent::kRecord ? std::make_shared<Row>() : nullptr;
  }
  RowPtr before = RowAt(rows_, path);
  const bool same_write =
      before && before->revision == record->stat.revision && before->bytes == record->value;
  // Reads are fresh, so a revision falls, or repeats with other bytes, only if the store went back.
  // A client that only reads may have no other sign of that.
  const bool rewound = before && (before->breaks != core_->continuity().breaks() ||
                                  (!same_write && record->stat.revision <= before->revision));
  if (same_write && !rewound && !(anew && before->outdated)) return before;

  auto row = std::make_shared<Row>();
  absl::StatusOr<Erased> decoded = Decode(decoder_, path, *record);
  row->problem = decoded.status();
  if (decoded.ok() && !anew && !rewound) {
    row->problem = CheckGeneration(before, *decoded);
    row->outdated = !row->problem.ok();
  }
  if (row->problem.ok()) {
    row->value = *std::move(decoded);
  } else {
    if (before) row->value = before->value;
    if (!before || before->problem != row->problem) core_->log().Warn(MessageOf(row->problem));
  }
  row->bytes = std::move(record->value);
  row->revision = record->stat.revision;
  row->breaks = breaks;
  return row;
}

absl::Status View::CheckGeneration(const RowPtr& before, const Erased& decoded) const {
  if (generation_ == nullptr || !before || !before->value) return absl::OkStatus();
  // Whoever repairs an unreadable document may have no way to know its generation.
  const bool repair = !before->problem.ok() && !before->outdated;
  const std::uint64_t highest = generation_(before->value);
  if (repair || generation_(decoded) >= highest) return absl::OkStatus();
  return MakeError(Error::kCorrupt,
                   fmt::format("{} went back from generation {} to {}; if that is meant, store it "
                               "again with a generation above {}",
                               root_, highest, generation_(decoded), highest));
}

absl::Status View::CheckNotOutdated(const Record& record) const {
  const RowPtr row = RowAt(rows_, root_);
  // A read that the row has overtaken is merely old.
  if (!row || root_deleted_ || record.stat.revision < row->revision) return absl::OkStatus();
  if (row->breaks != core_->continuity().breaks()) return absl::OkStatus();
  const absl::StatusOr<Erased> decoded = Decode(decoder_, root_, record);
  return decoded.ok() ? CheckGeneration(row, *decoded) : absl::OkStatus();
}

void View::Publish(const Rows& changed) {
  const std::lock_guard lock(mutex_);
  for (const auto& [path, after] : changed) {
    const RowPtr before = RowAt(rows_, path);
    if (after) {
      rows_[path] = after;
    } else {
      rows_.erase(path);
    }
    if (!Differ(before, after)) continue;
    for (const auto& subscriber : subscribers_) {
      const auto seen = subscriber->behind.try_emplace(path, before).first;
      if (!Differ(seen->second, after)) subscriber->behind.erase(seen);
      Wake(subscriber);
    }
  }
}

View::RowPtr View::Find(std::string_view path) const {
  const std::lock_guard lock(mutex_);
  return RowAt(rows_, path);
}

std::pair<View::RowPtr, View::RowPtr> View::FindBoth(std::string_view first,
                                                     std::string_view second) const {
  const std::lock_guard lock(mutex_);
  return {RowAt(rows_, first), RowAt(rows_, second)};
}

View::Rows View::rows() const {
  const std::lock_guard lock(mutex_);
  return rows_;
}

Subscription View::Subscribe(Listener listener) {
  auto subscriber = std::make_shared<Subscriber>();
  subscriber->relay = core_->NewRelay(std::move(listener));
  const std::lock_guard lock(mutex_);
  for (const auto& [path, row] : rows_) subscriber->behind.emplace(path, nullptr);
  subscribers_.push_back(subscriber);
  Wake(subscriber);
  return Subscription([view = weak_from_this(), subscriber] {
    subscriber->relay->Shut();
    if (const auto self = view.lock()) {
      const std::lock_guard lock(self->mutex_);
      self->subscribers_.remove(subscriber);
    }
  });
}

// Needs `mutex_`.
void View::Wake(const std::shared_ptr<Subscriber>& subscriber) {
  if (subscriber->behind.empty() || std::exchange(subscriber->awake, true)) return;
  core_->callbacks()->PostUncounted(
      [self = shared_from_this(), subscriber] { self->Deliver(subscriber); });
}

// Reports one row a task, so that a listener which throws misses no other.
void View::Deliver(const std::shared_ptr<Subscriber>& subscriber) {
  std::unique_lock lock(mutex_);
  subscriber->awake = false;
  Rows& behind = subscriber->behind;
  if (behind.empty() || !subscriber->relay->open()) return;
  const auto next = behind.upper_bound(subscriber->cursor);
  const auto before = behind.extract(next == behind.end() ? behind.begin() : next);
  const RowPtr after = RowAt(rows_, before.key());
  subscriber->cursor = before.key();
  Wake(subscriber);
  lock.unlock();
  subscriber->relay->Call(before.key(), before.mapped(), after);
}

}  // namespace metastore::internal
