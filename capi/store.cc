// Opening and closing a store, and its session.
#include "capi/log.h"
#include "capi/receiver.h"

namespace metastore::capi {
namespace {

static_assert(METASTORE_SESSION_REESTABLISHED == Ordinal(SessionEventType::kSessionReestablished) &&
              METASTORE_CAUSE_MIGRATION == Ordinal(SessionCause::kMigration));

constexpr std::uint64_t BitOf(Capability capability) {
  return std::uint64_t{1} << static_cast<int>(capability);
}
static_assert(METASTORE_CAN_ORDER_SEQUENCES == BitOf(Capability::kOrderedSequences));

Capabilities CapabilitiesIn(std::uint64_t bits) {
  Capabilities named;
  for (const Capability capability : kAllCapabilities) {
    if ((bits & BitOf(capability)) != 0) named.insert(capability);
    bits &= ~BitOf(capability);
  }
  if (bits != 0) {
    Refuse("a required capability is unknown to this library; install a later release",
           Error::kUnsupported);
  }
  return named;
}

void AddCredential(Options& options, std::string_view url, const metastore_credential_t& given) {
  static constexpr std::pair<std::string_view, std::string Credentials::*> kFields[] = {
      {"username", &Credentials::username},
      {"password", &Credentials::password},
      {"token", &Credentials::token},
      {"acl", &Credentials::acl},
      {"ca_file", &Credentials::ca_file},
      {"cert_file", &Credentials::cert_file},
      {"key_file", &Credentials::key_file},
      {"sasl", &Credentials::sasl},
      {"keytab_file", &Credentials::keytab_file},
      {"principal", &Credentials::principal},
      {"service_principal", &Credentials::service_principal},
  };
  Credentials& entry = options.credentials[std::string(given.endpoint ? given.endpoint : url)];
  const std::string_view key = Text(given.key, "a credential's key");
  const std::string_view value = Text(given.value, "a credential's value");
  if (key == "tls") {
    if (value != "true" && value != "false") Refuse("the credential tls must be true or false");
    entry.tls = value == "true";
    return;
  }
  // The message leaves the key out, in case it is a secret in the wrong place.
  std::string cause = "a credential's key is none of tls";
  for (const auto& [name, field] : kFields) {
    if (name == key) return void(entry.*field = value);
    cause.append(", ").append(name);
  }
  Refuse(cause);
}

Options OptionsFrom(std::string_view url, const metastore_options_t& given) {
  Options options;
  if (given.timeout_ms != 0) options.timeout = Span(given.timeout_ms, "timeout_ms");
  if (given.session_timeout_ms != 0) {
    options.session_timeout = Span(given.session_timeout_ms, "session_timeout_ms");
  }
  if (given.name) options.name = given.name;
  if (given.credential_count != 0 && !given.credentials) {
    Refuse("the credentials are NULL, and their count is not 0");
  }
  for (std::size_t i = 0; i < given.credential_count; ++i) {
    AddCredential(options, url, given.credentials[i]);
  }
  if (given.credentials_file) options.credentials_file = given.credentials_file;
  options.required_capabilities = CapabilitiesIn(given.required_capabilities);
  if (given.max_pending_calls != 0) options.max_pending_calls = given.max_pending_calls;
  if (given.max_pending_bytes != 0) options.max_pending_bytes = given.max_pending_bytes;
  if (given.max_pending_events != 0) options.max_pending_events = given.max_pending_events;
  options.read_only = given.read_only != 0;
  return options;
}

metastore_store* OpenHandle(std::string_view url, const metastore_options_t& given) {
  Options options = OptionsFrom(url, given);
  std::shared_ptr<LogDelivery> log;
  if (given.log.callback || given.log.queue) {
    log = std::make_shared<LogDelivery>(given.log);
    options.logger = log->NewLogger(given.log_level);
  }
  const absl::StatusOr<Store> store = Open(url, options);
  if (!store.ok()) throw Refusal{store.status()};
  const auto unfinished = std::make_shared<Unfinished>();
  const Origin origin = {internal::StoreAccess::CoreOf(*store), unfinished};
  return new metastore_store{log, *store, LockManager(*store), origin, unfinished};
}

void CloseHandle(std::unique_ptr<metastore_store> handle) {
  const std::shared_ptr<internal::CallbackExecutor> callbacks = handle->origin.core->callbacks();
  if (callbacks->inherited()) return;
  Future<void> closing = handle->store.Close();
  if (internal::MayBlock()) closing.Get().IgnoreError();

  std::shared_ptr<Unfinished> unfinished = std::move(handle->unfinished);
  if (!internal::MayBlock() || Executor::Current() == callbacks.get()) {
    if (handle->log) handle->log->Finish();
    unfinished->closed = std::move(handle);
    return callbacks->Post([unfinished = std::move(unfinished)] {});
  }
  // Listeners come first, since the calls that they make count as unfinished.
  AwaitPosted(*handle->origin.core->loop());
  AwaitPosted(*callbacks);
  Future<void> finished = unfinished->promise.future();
  unfinished.reset();
  finished.Get().IgnoreError();
  if (handle->log) handle->log->Finish();
}

}  // namespace
}  // namespace metastore::capi

using namespace metastore;
using namespace metastore::capi;

metastore_result_t* metastore_open(const char* url, const metastore_options_t* options) {
  const auto open = [&](Outcome& outcome) {
    metastore_options_t given = {};
    CopySized(options, &given, sizeof given);
    outcome.store = OpenHandle(Text(url, "the URL"), given);
  };
  return Answer(open).release();
}

metastore_result_t* metastore_ready(metastore_store_t* store, const metastore_receiver_t* then) {
  return Call(store, then, [](metastore_store& open) { return open.store.Ready(); });
}

metastore_result_t* metastore_info(metastore_store_t* store, const metastore_receiver_t* then) {
  return Call(
      store, then, [](metastore_store& open) { return open.store.Info(); },
      [](Outcome& outcome, StoreInfo info) {
        outcome.SetPath(std::move(info.url));
        outcome.SetValue(std::move(info.server_version));
        for (const Capability each : info.capabilities) outcome.capabilities |= BitOf(each);
      });
}

metastore_result_t* metastore_shutdown(metastore_store_t* store, const metastore_receiver_t* then) {
  return Call(store, then, [](metastore_store& open) { return open.store.Close(); });
}

void metastore_close(metastore_store_t* store) {
  if (store) [&]() noexcept { CloseHandle(std::unique_ptr<metastore_store>(store)); }();
}

metastore_result_t* metastore_on_session_event(metastore_store_t* store,
                                               const metastore_receiver_t* listener) {
  return Listen(store, listener, [](metastore_store& open, const Listener& to) {
    return open.store.OnSessionEvent([to](const SessionEvent& happened) {
      auto event = std::make_unique<Outcome>();
      event->state = Ordinal(happened.type);
      event->cause = Ordinal(happened.cause);
      event->SetMessage(happened.detail);
      to.Send(std::move(event));
    });
  });
}
