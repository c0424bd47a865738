// The tokens of a SASL login, by Cyrus SASL.
#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <string>
#include <string_view>

#include "backends/zookeeper/syntax.h"

namespace metastore::internal::zk {

// The client's side of one login. Any call may block, and so may the destructor, so only the
// session's workers may use it, one at a time.
class SaslExchange {
 public:
  struct Step {
    std::string token;  // for the server
    // The server has proved that it knows the secret. An empty token then need not be sent.
    bool last = false;
    // There is no token yet. Start must be called again, with `ask_kdc`.
    bool needs_kdc = false;
  };

  virtual ~SaslExchange() = default;

  // `host` is the server's name. kUnsupported: the mechanism is not installed.
  virtual absl::StatusOr<Step> Start(const std::string& host, bool ask_kdc) = 0;
  virtual absl::StatusOr<Step> Answer(std::string_view challenge) = 0;
  // Notes that the server has refused the login.
  virtual void OnRefused() = 0;
};

// What the logins of one session share. Its calls do not block, and any thread may make them.
class SaslIdentity {
 public:
  virtual ~SaslIdentity() = default;
  virtual std::shared_ptr<SaslExchange> NewExchange() = 0;
  // The length of the user's or principal's name, once an exchange has started.
  virtual std::size_t name_bytes() const = 0;
};

// It does not block. kUnsupported: this build has no SASL.
absl::StatusOr<std::shared_ptr<SaslIdentity>> MakeSaslIdentity(const SaslLogin& login);

}  // namespace metastore::internal::zk
