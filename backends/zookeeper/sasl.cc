#include "backends/zookeeper/sasl.h"

#include <fmt/core.h>
#include <openssl/crypto.h>
#include <sasl/sasl.h>

#include <array>
#include <mutex>
#include <utility>

#include "backends/zookeeper/kerberos.h"
#include "core/text.h"

namespace metastore::internal::zk {
namespace {

// What every ZooKeeper server calls itself in DIGEST-MD5.
constexpr const char* kDigestHost = "zk-sasl-md5";

// Cyrus SASL keeps all its callbacks under one type.
template <typename Function>
sasl_callback_t SaslCallback(unsigned long id, Function* function) {
  return {id, reinterpret_cast<int (*)()>(reinterpret_cast<void (*)()>(function)), nullptr};
}

int DropSaslLog(void* /*context*/, int /*level*/, const char* /*message*/) { return SASL_OK; }

// The library has no locks unless it is given some. If the program has started it already, its
// own settings stay. It is never shut down, since the program may be using it too.
int StartCyrus() {
  static const int result = [] {
    // Its plugins use OpenSSL, whose state `exit` would otherwise free under other threads.
    OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr);
    sasl_set_mutex([]() -> void* { return new std::mutex; },
                   [](void* mutex) { return static_cast<std::mutex*>(mutex)->lock(), SASL_OK; },
                   [](void* mutex) { return static_cast<std::mutex*>(mutex)->unlock(), SASL_OK; },
                   [](void* mutex) { delete static_cast<std::mutex*>(mutex); });
    return sasl_client_init(nullptr);
  }();
  return result;
}

// Without these, the library would write to syslog. The entries that have no function make it ask
// for their values through `sasl_interact_t`.
const sasl_callback_t* SaslCallbacks() {
  static const std::array<sasl_callback_t, 6> callbacks = {{
      SaslCallback(SASL_CB_LOG, DropSaslLog),
      {SASL_CB_USER, nullptr, nullptr},
      {SASL_CB_AUTHNAME, nullptr, nullptr},
      {SASL_CB_PASS, nullptr, nullptr},
      {SASL_CB_GETREALM, nullptr, nullptr},
      {SASL_CB_LIST_END, nullptr, nullptr},
  }};
  return callbacks.data();
}

struct CyrusIdentity final : SaslIdentity, std::enable_shared_from_this<CyrusIdentity> {
  explicit CyrusIdentity(const SaslLogin& given) : login(given), tickets(given) {}
  std::shared_ptr<SaslExchange> NewExchange() override;
  std::size_t name_bytes() const override {
    return login.kerberos ? tickets.principal_bytes() : login.username.size();
  }

  const SaslLogin login;
  KerberosTickets tickets;
};

class CyrusExchange final : public SaslExchange {
 public:
  explicit CyrusExchange(std::shared_ptr<CyrusIdentity> identity)
      : identity_(std::move(identity)), login_(identity_->login) {}
  ~CyrusExchange() override {
    if (connection_ != nullptr) sasl_dispose(&connection_);
  }
  CyrusExchange(const CyrusExchange&) = delete;
  CyrusExchange& operator=(const CyrusExchange&) = delete;

  absl::StatusOr<Step> Start(const std::string& server, bool ask_kdc) override {
    std::string host = kDigestHost;
    if (login_.kerberos) {
      host = login_.service_host.empty() ? server : login_.service_host;
      absl::StatusOr<GssCredential> credential = identity_->tickets.For(host, ask_kdc);
      if (!credential.ok()) return credential.status();
      if (!*credential) return Step{.token = "", .needs_kdc = true};
      credential_ = *std::move(credential);
    }
    int result = StartCyrus();
    if (result == SASL_OK) {
      result = sasl_client_new(login_.service.c_str(), host.c_str(), nullptr, nullptr,
                               SaslCallbacks(), 0, &connection_);
    }
    // ZooKeeper never wraps its messages, so the login may agree on no security layer.
    const sasl_security_properties_t no_layer = {};
    if (result == SASL_OK) result = sasl_setprop(connection_, SASL_SEC_PROPS, &no_layer);
    if (result == SASL_OK && credential_) {
      result = sasl_setprop(connection_, SASL_GSS_CREDS, credential_.get());
    }
    if (result != SASL_OK) return Failure(result);

    // DIGEST-MD5 is given no place for a first token. It would try to resume an earlier login,
    // which Java's server refuses.
    return Drive([this](sasl_interact_t** questions, const char** token, unsigned* size) {
      return sasl_client_start(connection_, login_.mechanism(), questions,
                               login_.kerberos ? token : nullptr, size, nullptr);
    });
  }

  absl::StatusOr<Step> Answer(std::string_view challenge) override {
    return Drive([&](sasl_interact_t** questions, const char** token, unsigned* size) {
      return sasl_client_step(connection_, challenge.data(),
                              static_cast<unsigned>(challenge.size()), questions, token, size);
    });
  }

  void OnRefused() override { identity_->tickets.Forget(); }

 private:
  // Repeats `call` until it has no more questions.
  template <typename Call>
  absl::StatusOr<Step> Drive(Call call) {
    sasl_interact_t* questions = nullptr;
    const char* token = nullptr;
    unsigned size = 0;
    int result = call(&questions, &token, &size);
    for (int round = 0; result == SASL_INTERACT && round < 4; ++round) {
      for (sasl_interact_t* each = questions; each->id != SASL_CB_LIST_END; ++each) Reply(*each);
      result = call(&questions, &token, &size);
    }
    if (result != SASL_OK && result != SASL_CONTINUE) return Failure(result);
    return Step{token != nullptr ? std::string(token, size) : "", result == SASL_OK};
  }

  // An empty answer leaves the realm, and whom to act as, to the server.
  void Reply(sasl_interact_t& question) const {
    std::string_view answer = "";
    if (question.id == SASL_CB_AUTHNAME) answer = login_.username;
    if (question.id == SASL_CB_PASS) answer = login_.password;
    question.result = answer.data();
    question.len = static_cast<unsigned>(answer.size());
  }

  absl::Status Failure(int result) const {
    if (result == SASL_NOMECH) {
      return MakeError(
          Error::kUnsupported,
          fmt::format("Cyrus SASL has no plugin for {}; install {}", login_.mechanism(),
                      login_.kerberos ? "libsasl2-modules-gssapi-mit" : "libsasl2-modules"));
    }
    const char* detail = connection_ != nullptr ? sasl_errdetail(connection_)
                                                : sasl_errstring(result, nullptr, nullptr);
    return MakeError(Error::kUnauthenticated, fmt::format("the SASL login by {} failed: {}",
                                                          login_.mechanism(), Printable(detail)));
  }

  const std::shared_ptr<CyrusIdentity> identity_;
  const SaslLogin& login_;
  GssCredential credential_;
  sasl_conn_t* connection_ = nullptr;
};

std::shared_ptr<SaslExchange> CyrusIdentity::NewExchange() {
  return std::make_shared<CyrusExchange>(shared_from_this());
}

}  // namespace

absl::StatusOr<std::shared_ptr<SaslIdentity>> MakeSaslIdentity(const SaslLogin& login) {
  return std::make_shared<CyrusIdentity>(login);
}

}  // namespace metastore::internal::zk
