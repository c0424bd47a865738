// A Backend with no Store above it, for the parts of its contract that Store does not expose.
#pragma once

#include <metastore/backend.h>

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "conformance/fixture.h"

namespace metastore::testing {

// A connected backend with its member record, called from the test's thread. It sends no
// heartbeats. The methods that return no error end the test if there is one.
class BareSession {
 public:
  // Uses the first entry of `options.credentials`, and `options.session_timeout`.
  BareSession(const std::string& url, const Options& options);
  ~BareSession();
  BareSession(const BareSession&) = delete;
  BareSession& operator=(const BareSession&) = delete;

  const SessionInfo& info() const { return info_; }
  const Recorder<Event>& events() const { return listener_->events; }

  // Calls a method of the backend on its loop.
  template <typename T, typename... Parameters, typename... Arguments>
  Future<T> Call(Future<T> (Backend::*method)(Parameters...), Arguments... arguments) {
    Promise<T> promise;
    Future<T> future = promise.future();
    loop_->Post([backend = backend_, method, promise = std::move(promise),
                 ... arguments = std::move(arguments)]() mutable {
      ((*backend).*method)(std::move(arguments)...)
          .OnReady([backend, promise = std::move(promise)](Result<T> result) mutable {
            promise.Set(std::move(result));
          });
    });
    return future;
  }

  // The outcome of each write of one batch.
  std::vector<Error> Apply(std::vector<Write> writes);
  absl::StatusOr<Written> Apply(Write write);
  Written Put(std::string path, std::string value = "");
  std::optional<Record> Get(std::string path);
  // By path. A path that is given twice fails the test.
  std::map<std::string, Entry> Scan(std::string path);
  void Unwatch(std::string path);
  void Close();

 private:
  struct Listener : BackendListener {
    void OnDisconnected(std::string_view /*cause*/) override {}
    void OnReconnected() override {}
    void OnExpired(std::string_view /*cause*/) override {}
    void OnEvent(Event event) override { events(event); }

    Recorder<Event> events;
  };

  std::shared_ptr<EventLoop> loop_ = NewEventLoop();
  std::shared_ptr<Listener> listener_ = std::make_shared<Listener>();
  std::shared_ptr<Backend> backend_;
  SessionInfo info_;
};

}  // namespace metastore::testing
