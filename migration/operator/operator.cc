// Migrator: carries an operator's calls to the loop, and opens their sessions.
#include "migration/operator/operator.h"

#include <algorithm>

#include "core/callbacks.h"
#include "core/registry.h"
#include "core/resources.h"
#include "core/store_core.h"
#include "core/text.h"
#include "migration/pulsar/bridge.h"
#include "migration/seal/seal.h"

namespace metastore {
namespace internal {
namespace {

// A successor has to wait this long for the claim of a coordinator that was killed.
constexpr Duration kLongestClaim = std::chrono::seconds(10);

Options ForOperator(Options options) {
  options.session_timeout = std::min(options.session_timeout, kLongestClaim);
  return options;
}

}  // namespace

Operator::Operator(Url source, Options given)
    : source_(std::move(source)),
      client_(std::make_shared<ClientProfile>(ForOperator(std::move(given)))),
      callbacks_(std::make_shared<CallbackExecutor>(options().callbacks, log())),
      idle_(loop()) {
  client_->member.Set("role", "operator");
}

Future<std::shared_ptr<Session>> Operator::Dial(Url url, bool read_only, int tries,
                                                InheritAcls inherit) {
  return DialFor(client_, std::move(url), read_only, tries, inherit);
}

Future<std::shared_ptr<Session>> Operator::DialAs(Url url, bool read_only, int tries,
                                                  std::function<void(Credentials&)> adjust) {
  auto client = std::make_shared<ClientProfile>(*client_);
  client->options.backend_factory = [make = options().backend_factory,
                                     adjust = std::move(adjust)](BackendContext context) {
    adjust(context.credentials);
    const auto make_backend = make ? make : FindScheme(context.url.scheme)->make;
    return make_backend(std::move(context));
  };
  return DialFor(std::move(client), std::move(url), read_only, tries, InheritAcls::kAlways);
}

Future<std::shared_ptr<Session>> Operator::DialFor(std::shared_ptr<ClientProfile> client, Url url,
                                                   bool read_only, int tries, InheritAcls inherit) {
  const Time deadline = loop().Now() + options().timeout;
  Backoff backoff(kConnectRetry);
  absl::Status status =
      MakeError(Error::kUnavailable, "no answer in " + FormatDuration(options().timeout));
  std::shared_ptr<Session> session;
  bool stopped = false;
  const Subscription stopping = stops_.Add([&](const std::string& reason) {
    stopped = true;
    if (session) session->End(SessionCause::kNetwork, reason);
  });
  while ((!closed_ || finishing_ != 0) && !stopped) {
    session = std::make_shared<Session>(client, url, read_only);
    session->SetInheritAcls(inherit);
    std::erase_if(sessions_, [](const auto& weak) { return weak.expired(); });
    std::erase_if(readers_, [](const auto& weak) { return weak.expired(); });
    sessions_.push_back(session);
    status = co_await WithDeadline(loop(), session->Open(), deadline, status);
    if (status.ok() && !stopped) {
      if (read_only) readers_.push_back(session);
      co_return session;
    }
    session->Close().Detach();
    const Duration delay = backoff.Next(loop());
    if (stopped) break;
    if (!IsTransient(status) || --tries == 0 || loop().Now() + delay >= deadline) {
      co_return Annotate(status, "cannot reach " + url.ToString());
    }
    (void)co_await Sleep(loop(), delay);
  }
  co_return MakeError(Error::kCancelled, "it was aborted");
}

Subscription Operator::Busy() {
  ++busy_;
  return Subscription([this] {
    if (--busy_ == 0) idle_.Notify();
  });
}

Subscription Operator::Finishing() {
  ++finishing_;
  return Subscription([this] { --finishing_; });
}

Future<void> Operator::Close() {
  const auto self = shared_from_this();
  closed_ = true;
  stops_.Notify("its coordinator was stopped");
  // Work that only reads has nothing to undo.
  for (const auto& weak : readers_) {
    if (const auto session = weak.lock()) session->Close().Detach();
  }
  while (busy_ != 0) (void)co_await idle_.Wait();
  std::vector<Future<void>> closing;
  for (const auto& weak : sessions_) {
    if (const auto session = weak.lock()) closing.push_back(session->Close());
  }
  co_return co_await AllOf(std::move(closing));
}

bool ShareServers(const Url& a, const Url& b) {
  if (a.scheme != b.scheme) return false;
  if (a.hosts.empty()) return a.path == b.path;
  return std::find_first_of(a.hosts.begin(), a.hosts.end(), b.hosts.begin(), b.hosts.end()) !=
         a.hosts.end();
}

}  // namespace internal

using internal::Operator;

struct Migrator::Owner {
  explicit Owner(std::shared_ptr<Operator> owned) : op(std::move(owned)) {}
  Owner(const Owner&) = delete;
  Owner& operator=(const Owner&) = delete;

  ~Owner() {
    const std::shared_ptr<EventLoop> loop = op->options().loop;
    const std::shared_ptr<Executor> callbacks = op->callbacks();
    Future<void> closing =
        internal::RunOnLoop(*loop, callbacks, [op = std::move(op)] { return op->Close(); });
    if (internal::MayBlock()) closing.Get().IgnoreError();
  }

  template <typename T>
  Future<T> Run(std::function<Future<T>(std::shared_ptr<Operator>)> work) const {
    return internal::RunOnLoop(op->loop(), op->callbacks(),
                               [op = op, work = std::move(work)] { return WhileBusy(op, work); });
  }

  template <typename T>
  static Future<T> WhileBusy(std::shared_ptr<Operator> op,
                             std::function<Future<T>(std::shared_ptr<Operator>)> work) {
    const Subscription busy = op->Busy();
    co_return co_await work(op);
  }

  template <typename T>
  Future<T> RunWith(std::string_view target,
                    std::function<Future<T>(std::shared_ptr<Operator>, Url)> work) const {
    return Run<T>([url = Url::Parse(target), work = std::move(work)](auto running) {
      return url.ok() ? work(std::move(running), *url) : Future<T>::Ready(url.status());
    });
  }

  std::shared_ptr<Operator> op;
};

Migrator::Migrator(std::shared_ptr<Operator> impl)
    : owner_(std::make_shared<Owner>(std::move(impl))) {}

absl::StatusOr<Migrator> Migrator::Open(std::string_view source, const Options& options) {
  absl::StatusOr<Url> url = internal::CheckOpening(source, options);
  if (!url.ok()) return url.status();
  try {
    return Migrator(std::make_shared<Operator>(*url, options));
  } catch (const std::system_error& error) {
    return Annotate(internal::OutOfResources(error), "cannot open " + url->ToString());
  }
}

Future<MigrationPlan> Migrator::Plan(std::string_view target,
                                     const MigrationOptions& options) const {
  return owner_->RunWith<MigrationPlan>(target, [options](auto op, Url url) {
    return internal::PlanMigration(std::move(op), std::move(url), options);
  });
}

Future<MigrationReport> Migrator::Start(std::string_view target,
                                        const MigrationOptions& options) const {
  return owner_->RunWith<MigrationReport>(target, [options](auto op, Url url) {
    return internal::RunMigration(std::move(op), std::move(url), options);
  });
}

Future<MigrationStatus> Migrator::Status() const {
  return owner_->Run<MigrationStatus>(internal::ReadStatus);
}

Future<MigrationStatus> Migrator::Abort() const {
  return owner_->Run<MigrationStatus>(internal::AbortMigration);
}

Future<Comparison> Migrator::Verify(std::string_view target) const {
  return owner_->RunWith<Comparison>(target, internal::CompareStores);
}

Future<Retirement> Migrator::CheckRetirement() const {
  return owner_->Run<Retirement>(internal::CheckRetirement);
}

Future<SealReport> Migrator::Seal() const {
  return owner_->Run<SealReport>([](auto op) { return internal::SealStore(op, op->source()); });
}

Future<SealReport> Migrator::Unseal() const {
  return owner_->Run<SealReport>([](auto op) { return internal::UnsealStore(op, op->source()); });
}

Future<void> Migrator::Bridge(std::function<void(std::string_view)> on_step) const {
  return owner_->Run<void>([on_step = std::move(on_step)](auto op) {
    return internal::RunBridge(std::move(op), on_step);
  });
}

}  // namespace metastore
