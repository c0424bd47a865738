// Store: checks a user's call, and carries it to the loop and its answer back.
#include <fmt/core.h>
#include <metastore/store.h>

#include <algorithm>

#include "core/capabilities.h"
#include "core/delete_tree.h"
#include "core/path.h"
#include "core/store_core.h"
#include "core/text.h"
#include "core/transaction.h"

namespace metastore {

using internal::Call;
using internal::ReadCall;
using internal::StoreCore;
using internal::WriteCall;

namespace {

absl::Status Invalid(std::string_view path, std::string_view cause) {
  return MakeError(Error::kInvalidArgument,
                   fmt::format("cannot write {}: {}", internal::Quote(path), cause));
}

absl::Status ValidateWritable(std::string_view path) {
  absl::Status status = ValidatePath(path);
  if (!status.ok()) return status;
  if (path == "/") return Invalid(path, "the root is not a record");
  if (internal::IsPrivate(path)) return Invalid(path, "that subtree belongs to the library");
  return status;
}

absl::StatusOr<ReadCall> MakeRead(std::string_view path, ReadOptions options) {
  if (absl::Status status = ValidatePath(path); !status.ok()) return status;
  return ReadCall{std::string(path), options};
}

// On the loop.
void Receive(Call& call) {
  const std::shared_ptr<StoreCore> core = std::move(call.destination);
  if (call.writes()) core->used_capabilities()->AddNeedsOf(call.as_write());
  core->dispatcher().Add(call);
}

// Blocks until `executor` has run what was posted to it before.
void Flush(Executor& executor) {
  Promise<void> promise;
  Future<void> flushed = promise.future();
  executor.Post([promise = std::move(promise)]() mutable { promise.Set(absl::OkStatus()); });
  flushed.Get().IgnoreError();
}

Future<Subscription> StartWatch(std::shared_ptr<StoreCore> core, std::string path,
                                std::function<void(const Event&)> listener) {
  const auto relay = core->NewRelay(std::move(listener));
  const std::size_t limit = core->options().max_pending_events;
  // Once the backlog is full, it ends in a resync that has yet to be delivered. That covers every
  // event until the listener has caught up.
  auto forward = [relay = relay.get(), path, limit,
                  overflowed = false](const Event& event) mutable {
    const std::size_t backlog = relay->backlog();
    if (overflowed && backlog != 0) return;
    overflowed = backlog >= limit;
    relay->SendAfterCaches(overflowed ? Event{EventType::kResync, path} : event);
  };
  Subscription subscription = relay->Subscribe();
  const absl::Status started = co_await core->StartWatch(path, forward, relay->source);
  METASTORE_CO_CHECK(started);
  co_return subscription;
}

Future<bool> HasCapability(std::shared_ptr<StoreCore> core, Capability capability) {
  const absl::Status ready = co_await core->Ready();
  METASTORE_CO_CHECK(ready);
  co_return internal::CapabilitiesOf(core->traits()).contains(capability);
}

Future<StoreInfo> Describe(std::shared_ptr<StoreCore> core) {
  constexpr Duration kLongestWaitForVersion = std::chrono::seconds(2);
  const auto route = co_await core->CurrentRoute();
  METASTORE_CO_CHECK(route);
  const std::shared_ptr<internal::Session> session = route->session;
  StoreInfo info;
  info.url = session->url().ToString();
  info.backend = session->url().scheme;
  info.capabilities = internal::CapabilitiesOf(session->traits());
  for (const internal::Json& hop : core->client().member["via"].elements()) {
    if (hop.AsString() != info.url) info.forwarded_from.push_back(hop.AsString().value_or(""));
  }
  Future<std::string> asking = internal::WithDeadline(
      *core->loop(), session->Call(&Backend::ServerVersion),
      core->DeadlineFor(std::min(kLongestWaitForVersion, core->options().timeout)),
      MakeError(Error::kTimeout, "no answer"));
  const auto version = co_await asking;
  info.server_version = version.value_or("");
  co_return info;
}

}  // namespace

absl::StatusOr<WriteCall> internal::MakePut(std::string_view path, std::string value,
                                            const PutOptions& options) {
  absl::Status status = ValidateWritable(options.sequential ? SequentialPath(path, 0) : path);
  if (!status.ok()) return status;
  if (value.size() > kMaxValueBytes) {
    return Invalid(path, fmt::format("the value has {} bytes, and the limit is {}",
                                     FormatCount(value.size()), FormatCount(kMaxValueBytes)));
  }
  if (options.if_version && (options.if_absent || options.sequential)) {
    return Invalid(path, "a put that must create its record cannot also expect a version");
  }
  WriteCall call(Write::Put(std::string(path), std::move(value)));
  call.write.if_absent = options.if_absent;
  call.write.if_version = options.if_version;
  call.write.ephemeral = options.ephemeral;
  call.write.sequential = options.sequential;
  call.timeout = options.timeout;
  return call;
}

absl::StatusOr<WriteCall> internal::MakeDelete(std::string_view path,
                                               const DeleteOptions& options) {
  if (absl::Status status = ValidateWritable(path); !status.ok()) return status;
  WriteCall call(Write::Delete(std::string(path)));
  call.write.if_version = options.if_version;
  call.timeout = options.timeout;
  return call;
}

struct Store::Owner {
  explicit Owner(std::shared_ptr<StoreCore> owned) : core(std::move(owned)) {}
  Owner(const Owner&) = delete;
  Owner& operator=(const Owner&) = delete;

  // The threads are held to the end, so that they are joined here and not left to the exit.
  ~Owner() {
    Future<void> closing = Close();
    if (!internal::MayBlock() || core->callbacks()->inherited()) return;
    closing.Get().IgnoreError();
    const std::shared_ptr<EventLoop> loop = core->loop();
    const std::shared_ptr<EventLoop> callback_thread = core->callback_thread();
    const bool in_callback = Executor::Current() == core->callbacks().get();
    loop->Post([last = std::move(core)] {});
    Flush(*loop);
    if (callback_thread && !in_callback) Flush(*callback_thread);
  }

  Future<void> Close() const {
    core->admission().Close();
    return core->RunAlways([core = core] { return core->Close(); });
  }

  template <typename T, typename Request>
  Future<T> Send(absl::StatusOr<Request> request) const {
    if (!request.ok()) return core->Refuse<T>(request.status());
    auto [call, future] = Call::Make<T>(*std::move(request), core->callbacks());
    const std::size_t bytes = call->size();
    if (absl::Status room = core->admission().Admit(bytes); !room.ok()) {
      return core->Refuse<T>(std::move(room));
    }
    call->charge = bytes;
    call->destination = core;
    // The task is small enough to need no allocation.
    core->loop()->Post([sent = std::move(call)] { Receive(*sent); });
    return std::move(future);
  }

  std::shared_ptr<StoreCore> core;
};

const std::shared_ptr<StoreCore>& internal::StoreAccess::CoreOf(const Store& store) {
  return store.owner_->core;
}

Store internal::StoreAccess::Adopt(std::shared_ptr<StoreCore> core) {
  return Store(std::move(core));
}

Store::Store(std::shared_ptr<StoreCore> core) : owner_(std::make_shared<Owner>(std::move(core))) {}

Future<void> Store::Ready() const { return owner_->Send<void>(MakeRead("/", {})); }

Future<std::optional<Record>> Store::Get(std::string_view path, ReadOptions options) const {
  return owner_->Send<std::optional<Record>>(MakeRead(path, options));
}

Future<std::vector<std::string>> Store::Children(std::string_view path, ReadOptions options) const {
  return owner_->Send<std::vector<std::string>>(MakeRead(path, options));
}

Future<Written> Store::Put(std::string_view path, std::string value, PutOptions options) const {
  return owner_->Send<Written>(internal::MakePut(path, std::move(value), options));
}

Future<void> Store::Delete(std::string_view path, DeleteOptions options) const {
  return owner_->Send<void>(internal::MakeDelete(path, options));
}

Future<void> Store::DeleteTree(std::string_view path) const {
  return internal::DeleteTree(owner_->core, path, [core = owner_->core](const std::string& record) {
    return core->Submit(WriteCall(Write::Delete(record)));
  });
}

Future<std::vector<Written>> Store::Commit(const Transaction& transaction,
                                           CommitOptions options) const {
  return owner_->Send<std::vector<Written>>(internal::MakeCommit(transaction, options));
}

Future<Subscription> Store::Watch(std::string_view path,
                                  std::function<void(const Event&)> listener) const {
  const std::shared_ptr<StoreCore>& core = owner_->core;
  absl::Status status = ValidatePath(path);
  if (!status.ok()) return core->Refuse<Subscription>(std::move(status));
  return core->Run([core, path = std::string(path), listener = std::move(listener)]() mutable {
    return StartWatch(core, std::move(path), std::move(listener));
  });
}

Subscription Store::OnSessionEvent(std::function<void(const SessionEvent&)> listener) const {
  const auto relay = owner_->core->NewRelay(std::move(listener));
  owner_->core->loop()->Post([relay, core = owner_->core] {
    relay->source =
        core->OnSessionEvent([relay = relay.get(), core = core.get()](const SessionEvent& event) {
          const bool opening =
              event.type == SessionEventType::kSessionReestablished && core->first_establishment();
          if (!opening) relay->SendAfterCaches(event);
        });
  });
  return relay->Subscribe();
}

Future<bool> Store::Supports(Capability capability) const {
  return owner_->core->Run(
      [core = owner_->core, capability] { return HasCapability(core, capability); });
}

Future<StoreInfo> Store::Info() const {
  return owner_->core->Run([core = owner_->core] { return Describe(core); });
}

Future<StoreStats> Store::Stats() const {
  return owner_->core->RunAlways(
      [core = owner_->core] { return Future<StoreStats>::Ready(core->Stats()); });
}

Future<void> Store::Close() const { return owner_->Close(); }

std::string_view Name(SessionEventType type) {
  switch (type) {
    case SessionEventType::kConnectionLost:
      return "connection_lost";
    case SessionEventType::kReconnected:
      return "reconnected";
    case SessionEventType::kSessionLost:
      return "session_lost";
    case SessionEventType::kSessionReestablished:
      break;
  }
  return "session_reestablished";
}

std::string_view Name(SessionCause cause) {
  switch (cause) {
    case SessionCause::kNetwork:
      return "network";
    case SessionCause::kExpired:
      return "expired";
    case SessionCause::kDeadline:
      return "deadline";
    case SessionCause::kMigration:
      break;
  }
  return "migration";
}

}  // namespace metastore
