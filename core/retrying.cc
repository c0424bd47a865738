#include "core/retrying.h"

#include <deque>
#include <numeric>

namespace metastore::internal::retrying {
namespace {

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

template <typename Item, typename Answer>
Future<std::vector<Result<Answer>>> InBatches(
    SessionPtr session, std::vector<Item> items,
    std::function<Future<std::vector<Result<Answer>>>(std::vector<Item>)> send) {
  struct Flight {
    std::size_t first;
    std::size_t end;
    Future<std::vector<Result<Answer>>> answers;
  };
  std::vector<Result<Answer>> results(items.size());
  std::vector<std::size_t> todo(items.size());
  std::iota(todo.begin(), todo.end(), 0);
  Backoff backoff(kRequestRetry);
  while (true) {
    std::vector<std::size_t> again;
    std::deque<Flight> flights;
    for (std::size_t next = 0; next < todo.size() || !flights.empty();) {
      while (next < todo.size() && flights.size() < session->traits().max_batches_in_flight) {
        const std::size_t first =
            std::exchange(next, BatchEnd(items, todo, next, session->traits()));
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
    const absl::Status alive = co_await Pause(session, backoff);
    if (alive.ok()) continue;
    for (const std::size_t index : todo) results[index] = alive;
    co_return results;
  }
}

}  // namespace

Future<void> Pause(SessionPtr session, Backoff& backoff) {
  if (!session->ended()) (void)co_await Sleep(session->loop(), backoff.Next(session->loop()));
  co_return session->CheckAlive() ? absl::OkStatus() : session->Lost();
}

Future<std::vector<std::optional<Record>>> ReadAll(SessionPtr session,
                                                   std::vector<std::string> paths) {
  auto reading = InBatches<std::string, std::optional<Record>>(
      session, std::move(paths), [&](auto batch) { return session->Get(std::move(batch), true); });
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

Future<std::optional<Record>> Read(SessionPtr session, std::string path) {
  std::vector<std::string> paths(1, path);
  auto records = co_await ReadAll(session, std::move(paths));
  METASTORE_CO_CHECK(records);
  co_return std::move(records->front());
}

Future<Session::Readings> ReadFromTop(const SessionPtr& session, std::vector<std::string> paths) {
  return InBatches<std::string, std::optional<Record>>(
      session, std::move(paths),
      [session](auto batch) { return session->Call(&Backend::GetFromTop, std::move(batch)); });
}

Future<std::vector<std::string>> List(const SessionPtr& session, const std::string& path) {
  return Repeat(session, [session, path] { return session->Children(path, true); });
}

Future<Session::Outcomes> CommitAll(const SessionPtr& session, std::vector<Write> writes) {
  return InBatches<Write, Written>(session, std::move(writes), [session](auto batch) {
    return session->Apply(std::move(batch));
  });
}

Future<Written> Commit(SessionPtr session, Write write) {
  std::vector<Write> writes;
  writes.push_back(std::move(write));
  auto outcomes = co_await CommitAll(session, std::move(writes));
  METASTORE_CO_CHECK(outcomes);
  co_return std::move(outcomes->front());
}

}  // namespace metastore::internal::retrying
