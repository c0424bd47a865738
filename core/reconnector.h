#pragma once

#include <memory>

#include "core/store_core.h"

namespace metastore::internal {

// Keeps a store in session until it closes. Whenever a session ends, or cannot be opened, it opens
// another. A subclass decides when calls may go to each. Belongs to the loop.
class Reconnector : public std::enable_shared_from_this<Reconnector> {
 public:
  Reconnector(std::shared_ptr<StoreCore> core, Url url)
      : core_(std::move(core)), url_(std::move(url)) {}
  virtual ~Reconnector() = default;

  Background Run();

 protected:
  const std::shared_ptr<StoreCore>& core() const { return core_; }
  EventLoop& loop() const { return *core_->loop(); }
  const Url& url() const { return url_; }
  // Null while one is being opened.
  const std::shared_ptr<Session>& session() const { return session_; }
  // Whether calls go to that session.
  bool attached() const { return state_ == State::kAttached; }

  void Attach(Route route);
  // Goes on with a session that is open already, or if that is null, with a new one. The caller
  // ends the present session.
  void Replace(std::shared_ptr<Session> session);
  // Opens later sessions at `url`.
  void Redirect(Url url);

  // Opens `session`, and calls Replace with it unless it is no longer the one that IsOpening.
  virtual Future<void> Open(std::shared_ptr<Session> session) = 0;
  bool IsOpening(const std::shared_ptr<Session>& session) const { return session == opening_; }
  // Called over and over while the session lives. It waits until there is something new to do, or
  // the session has ended. After an error, the next call comes with backoff.
  virtual Future<void> Serve() = 0;
  virtual void OnSessionEnded() = 0;

 private:
  enum class State { kConnecting, kOpen, kAttached };

  Future<void> Connect();

  const std::shared_ptr<StoreCore> core_;
  Url url_;
  State state_ = State::kConnecting;
  std::shared_ptr<Session> opening_;
  std::shared_ptr<Session> session_;
  std::uint64_t redirects_ = 0;
};

}  // namespace metastore::internal
