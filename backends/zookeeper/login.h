#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "backends/zookeeper/endpoint.h"

namespace metastore::internal::zk {

// The SASL login of one connection. It begins when the server has granted a session, and keeps that
// reply from the client until it has succeeded. So the client sends no request before then.
class Login {
 public:
  // They may be called inside OnInput, and must not destroy the login.
  struct Handlers {
    // The first token is at hand, so it is time to connect.
    Task on_prepared;
    absl::AnyInvocable<void(std::string_view frame)> send;
    // With the server's reply to the handshake, and its length in front.
    absl::AnyInvocable<void(std::string_view reply)> pass_on;
    absl::AnyInvocable<void(const absl::Status& cause)> on_failure;
  };

  // Starts to make the first token, which may take the KDC.
  Login(const Endpoint& endpoint, Handlers handlers);
  ~Login();
  Login(const Login&) = delete;
  Login& operator=(const Login&) = delete;

  // Removes the frames that are for the login from the front of `unread`.
  void OnInput(std::string_view& unread);
  bool succeeded() const { return state_ == State::kSucceeded; }
  // Calls no more handlers.
  void Stop();

 private:
  enum class State { kWorking, kAwaitingSession, kAwaitingToken, kSucceeded, kStopped };

  void Start(const std::string& host, bool ask_kdc);
  void OnSession(std::string_view reply, std::string_view frame);
  void OnToken(std::string_view frame);
  void OnStep(absl::StatusOr<SaslExchange::Step> step);
  void SendToken();
  void Succeed();
  void Fail(const absl::Status& cause);

  const std::shared_ptr<Worker> worker_;
  const std::shared_ptr<Worker> kdc_worker_;
  // Only the workers call it, one after the other.
  std::shared_ptr<SaslExchange> exchange_;
  Handlers handlers_;
  // The worker's jobs are wanted while this exists.
  std::shared_ptr<bool> wanted_ = std::make_shared<bool>();

  State state_ = State::kWorking;
  SaslExchange::Step step_;
  // The server's reply to the handshake; empty until it has come.
  std::string granted_;
};

}  // namespace metastore::internal::zk
