// A session's requests and watches.
#include <algorithm>
#include <deque>
#include <numeric>

#include "core/path.h"
#include "core/session.h"

namespace metastore::internal {
namespace {

Backoff RetryDelays() { return {std::chrono::milliseconds(10), std::chrono::milliseconds(250)}; }

using internal::SizeOf;
std::size_t SizeOf(const std::string& path) { return path.size(); }

// The end of the longest batch that starts at `first`, among the items that `todo` picks.
template <typename Item>
std::size_t BatchEnd(const std::vector<Item>& items, const std::vector<std::size_t>& todo,
                     std::size_t first, const Traits& traits) {
  std::size_t end = first + 1;
  std::size_t bytes = SizeOf(items[todo[first]]);
  while (end < todo.size() && end - first < traits.max_batch_operations) {
    bytes += SizeOf(items[todo[end]]);
    if (bytes > traits.max_batch_bytes) break;
    ++end;
  }
  return end;
}

absl::Status Miscounted() {
  return MakeError(Error::kInternal, "the backend answered a batch with the wrong count");
}

}  // namespace

Future<Session::Readings> Session::Get(std::vector<std::string> paths, bool fresh) {
  const auto self = shared_from_this();
  if (!CheckAlive()) co_return Lost();
  const std::size_t count = paths.size();
  auto readings = co_await backend_->Get(std::move(paths), fresh);
  EndIfLost(readings.status());
  if (!CheckAlive()) co_return Lost();
  METASTORE_CO_CHECK(readings);
  if (readings->size() != count) co_return Miscounted();
  for (const auto& found : *readings) {
    if (!found.ok() || !*found) continue;
    highest_revision_ = std::max(highest_revision_, (*found)->stat.revision);
  }
  co_return readings;
}

Future<std::vector<std::string>> Session::Children(std::string path, bool fresh) {
  const auto self = shared_from_this();
  if (!CheckAlive()) co_return Lost();
  const bool root = path == "/";
  auto names = co_await backend_->Children(std::move(path), fresh);
  EndIfLost(names.status());
  if (!CheckAlive()) co_return Lost();
  METASTORE_CO_CHECK(names);
  if (root) std::erase(*names, NameOf(kPrivateRoot));
  std::sort(names->begin(), names->end());
  co_return names;
}

Future<Session::Outcomes> Session::Apply(std::vector<Write> writes) {
  const auto self = shared_from_this();
  if (!CheckAlive()) co_return Lost();
  const std::size_t count = writes.size();
  auto outcomes = co_await backend_->Apply(std::move(writes));
  // Where the server lets a dead session write, a late reply may be for a write that came too late.
  if (!CheckAlive() && !traits().guarded_writes) {
    co_return MakeError(Error::kOutcomeUnknown, MessageOf(Lost()));
  }
  // In a task of its own, so that the caller first learns which writes were surely not applied.
  absl::Status lost = outcomes.status();
  if (outcomes.ok()) {
    if (outcomes->size() != count) co_return Miscounted();
    for (const auto& outcome : *outcomes) {
      if (outcome.ok()) highest_revision_ = std::max(highest_revision_, outcome->stat.revision);
      if (ErrorOf(outcome) == Error::kSessionLost) lost = outcome.status();
    }
  }
  if (!lost.ok())
    loop().PostAt(loop().Now() + Duration(1), [self, lost] { self->EndIfLost(lost); });
  co_return outcomes;
}

Future<void> Session::Pause(Backoff& backoff) {
  if (!ended()) (void)co_await Sleep(loop(), backoff.Next(loop()));
  co_return CheckAlive() ? absl::OkStatus() : Lost();
}

// Only for calls that may be repeated after an unknown outcome.
template <typename T>
Future<T> Session::Persist(std::function<Future<T>()> attempt) {
  const auto self = shared_from_this();
  Backoff backoff = RetryDelays();
  while (CheckAlive()) {
    Result<T> result = co_await attempt();
    EndIfLost(StatusOf(result));
    if (!CheckAlive()) break;
    if (!IsTransient(StatusOf(result)) && ErrorOf(result) != Error::kOutcomeUnknown) {
      co_return result;
    }
    (void)co_await Pause(backoff);
  }
  co_return Lost();
}

template <typename Item, typename Answer>
Future<std::vector<Result<Answer>>> Session::InBatches(
    std::vector<Item> items,
    std::function<Future<std::vector<Result<Answer>>>(std::vector<Item>)> send) {
  struct Flight {
    std::size_t first;
    std::size_t end;
    Future<std::vector<Result<Answer>>> answers;
  };
  const auto self = shared_from_this();
  std::vector<Result<Answer>> results(items.size());
  std::vector<std::size_t> todo(items.size());
  std::iota(todo.begin(), todo.end(), 0);
  Backoff backoff = RetryDelays();
  while (true) {
    std::vector<std::size_t> again;
    std::deque<Flight> flights;
    for (std::size_t next = 0; next < todo.size() || !flights.empty();) {
      while (next < todo.size() && flights.size() < traits().max_batches_in_flight) {
        const std::size_t first = std::exchange(next, BatchEnd(items, todo, next, traits()));
        std::vector<Item> batch;
        for (std::size_t i = first; i < next; ++i) batch.push_back(items[todo[i]]);
        flights.push_back(Flight{first, next, send(std::move(batch))});
      }
      Flight flight = std::move(flights.front());
      flights.pop_front();
      auto answers = co_await flight.answers;
      for (std::size_t i = flight.first; i < flight.end; ++i) {
        Result<Answer>& result = results[todo[i]];
        result = answers.ok() ? std::move((*answers)[i - flight.first]) : answers.status();
        if (IsTransient(result.status())) again.push_back(todo[i]);
      }
    }
    if (again.empty()) co_return results;
    todo = std::move(again);
    const absl::Status alive = co_await Pause(backoff);
    if (alive.ok()) continue;
    for (const std::size_t index : todo) results[index] = alive;
    co_return results;
  }
}

Future<std::vector<std::optional<Record>>> Session::ReadAll(std::vector<std::string> paths) {
  auto reading = InBatches<std::string, std::optional<Record>>(
      std::move(paths), [this](auto batch) { return Get(std::move(batch), true); });
  auto readings = co_await reading;
  METASTORE_CO_CHECK(readings);
  std::vector<std::optional<Record>> records;
  records.reserve(readings->size());
  for (auto& result : *readings) {
    METASTORE_CO_CHECK(result);
    records.push_back(*std::move(result));
  }
  co_return records;
}

Future<std::optional<Record>> Session::Read(std::string path) {
  std::vector<std::string> paths(1, path);
  auto records = co_await ReadAll(std::move(paths));
  METASTORE_CO_CHECK(records);
  co_return std::move(records->front());
}

Future<Session::Outcomes> Session::CommitAll(std::vector<Write> writes) {
  return InBatches<Write, Written>(std::move(writes),
                                   [this](auto batch) { return Apply(std::move(batch)); });
}

Future<Written> Session::Commit(Write write) {
  std::vector<Write> writes;
  writes.push_back(std::move(write));
  auto outcomes = co_await CommitAll(std::move(writes));
  METASTORE_CO_CHECK(outcomes);
  co_return std::move(outcomes->front());
}

Future<std::vector<std::string>> Session::List(std::string path) {
  return Persist<std::vector<std::string>>([this, path] { return Children(path, true); });
}

Future<void> Session::FlushWatches() {
  return Persist<void>([this] { return backend_->FlushWatches(); });
}

Future<std::int64_t> Session::NextSequence(std::string parent) {
  return Persist<std::int64_t>([this, parent] { return backend_->NextSequence(parent); });
}

Future<void> Session::AdvanceSequence(std::string parent, std::int64_t next) {
  return Persist<void>([this, parent, next] { return backend_->AdvanceSequence(parent, next); });
}

Future<void> Session::RaiseVersions(std::int64_t floor) {
  return Persist<void>([this, floor] { return backend_->RaiseVersions(floor); });
}

Future<Session::Readings> Session::ReadFromTop(std::vector<std::string> paths) {
  return InBatches<std::string, std::optional<Record>>(std::move(paths), [this](auto batch) {
    return CheckAlive() ? backend_->GetFromTop(std::move(batch)) : Future<Readings>::Ready(Lost());
  });
}

Future<std::int64_t> Session::Count(std::vector<std::string> skip) {
  return Persist<std::int64_t>([this, skip] { return backend_->Count(skip); });
}

Future<std::vector<std::string>> Session::Restricted(std::vector<std::string> paths) {
  return Persist<std::vector<std::string>>([this, paths] { return backend_->Restricted(paths); });
}

Future<void> Session::CheckRoom(std::uint64_t records, std::uint64_t bytes) {
  return Persist<void>([this, records, bytes] { return backend_->CheckRoom(records, bytes); });
}

Future<void> Session::Scan(std::string path, ScanOptions options, PageHandler handler) {
  const auto self = shared_from_this();
  if (!CheckAlive()) co_return Lost();
  const absl::Status status = co_await backend_->Scan(std::move(path), options, std::move(handler));
  co_return CheckAlive() ? status : Lost();
}

Subscription Session::Watch(std::string path, std::function<void(const Event&)> listener,
                            std::optional<Promise<void>> armed) {
  if (ended()) {
    if (armed) armed->Set(Lost());
    return {};
  }
  const auto [entry, added] = watches_.try_emplace(path);
  WatchedPath& watched = entry->second;
  Subscription listening = watched.listeners.Add(std::move(listener));
  if (armed && watched.armed) armed->Set(absl::OkStatus());
  if (armed && !watched.armed) watched.waiting.push_back(*std::move(armed));
  if (added) loop().Post([self = shared_from_this(), path] { self->ArmWatch(path).Detach(); });
  return Subscription([weak = weak_from_this(), path, listening = std::move(listening)]() mutable {
    listening.Cancel();
    if (const auto self = weak.lock()) self->DropIfUnwatched(path);
  });
}

Future<void> Session::ArmWatch(std::string path) {
  const auto self = shared_from_this();
  auto arming = Persist<void>([this, path] { return backend_->Watch(path); });
  const absl::Status status = co_await arming;
  if (ended()) co_return status;
  const auto entry = watches_.find(path);
  entry->second.armed = status.ok();
  for (Promise<void>& promise : std::exchange(entry->second.waiting, {})) promise.Set(status);
  if (status.ok()) {
    DropIfUnwatched(path);
  } else {
    watches_.extract(entry);
  }
  co_return status;
}

void Session::DropIfUnwatched(const std::string& path) {
  const auto entry = watches_.find(path);
  if (entry == watches_.end() || !entry->second.armed || !entry->second.listeners.empty()) return;
  watches_.erase(entry);
  if (!ended()) backend_->Unwatch(path);
}

void Session::OnEvent(Event event) {
  if (!CheckAlive()) return;
  Deliver(event);
  if (event.type == EventType::kResync) {
    std::vector<std::string> below;
    for (auto entry = watches_.upper_bound(event.path);
         entry != watches_.end() && entry->first.starts_with(event.path); ++entry) {
      if (IsWithin(entry->first, event.path)) below.push_back(entry->first);
    }
    for (const std::string& path : below) {
      const auto entry = watches_.find(path);
      if (entry != watches_.end()) entry->second.listeners.Notify(Event{EventType::kResync, path});
    }
  } else if (event.type != EventType::kModified && event.path != kPrivateRoot &&
             event.path != "/") {
    Deliver(Event{EventType::kChildrenChanged, std::string(ParentOf(event.path))});
  }
}

void Session::Deliver(const Event& event) {
  const std::string_view top = IsPrivate(event.path) ? kPrivateRoot : "/";
  for (std::string_view path = event.path;; path = ParentOf(path)) {
    if (const auto entry = watches_.find(path); entry != watches_.end()) {
      entry->second.listeners.Notify(event);
    }
    if (path == top) return;
  }
}

}  // namespace metastore::internal
