// Calls for the library's own work on one session, which pass by a store's queue and write gate.
// They batch any amount, read fresh, and try again for as long as the session lives. After that
// they give kSessionLost.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/session.h"

namespace metastore::internal::retrying {

using SessionPtr = std::shared_ptr<Session>;

Future<std::optional<Record>> Read(SessionPtr session, std::string path);
Future<std::vector<std::optional<Record>>> ReadAll(SessionPtr session,
                                                   std::vector<std::string> paths);
Future<Session::Readings> ReadFromTop(const SessionPtr& session, std::vector<std::string> paths);
Future<std::vector<std::string>> List(const SessionPtr& session, const std::string& path);
// A write is tried again only if it surely changed nothing. No two may share a path.
Future<Written> Commit(SessionPtr session, Write write);
Future<Session::Outcomes> CommitAll(const SessionPtr& session, std::vector<Write> writes);

// Waits a little before another attempt; kSessionLost if there is none to make.
Future<void> Pause(SessionPtr session, Backoff& backoff);

// For an `attempt` that does no harm if it is repeated after an unknown outcome.
template <typename Attempt>
auto Repeat(SessionPtr session, Attempt attempt) -> decltype(attempt()) {
  Backoff backoff(kRequestRetry);
  while (session->CheckAlive()) {
    auto result = co_await attempt();
    if (!IsTransient(StatusOf(result)) && ErrorOf(result) != Error::kOutcomeUnknown)
      co_return result;
    (void)co_await Pause(session, backoff);
  }
  co_return session->Lost();
}

// Repeats a method of the session's backend.
template <typename Method, typename... Args>
auto Call(const SessionPtr& session, Method method, Args... args) {
  return Repeat(session, [session, method, args...] { return session->Call(method, args...); });
}

}  // namespace metastore::internal::retrying
