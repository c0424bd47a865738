#include <fmt/core.h>
#include <metastore/registry.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <mutex>
#include <vector>

#include "core/fork.h"
#include "core/path.h"
#include "core/text.h"
#include "locks/resource_lock_impl.h"
#include "recipes/common.h"
#include "recipes/view.h"

namespace metastore {
namespace internal {
namespace {

constexpr std::string_view kReadOnlyFolder = "readonly";
// How long a writable instance gives a read-only one with its id to yield, and how often it looks.
constexpr Duration kRivalGrace = std::chrono::seconds(2);
constexpr Duration kRivalPoll = std::chrono::milliseconds(100);
constexpr std::string_view kRivalFound = "someone else has its id in the other role";

std::string RecordPath(std::string_view root, std::string_view id, bool read_only) {
  return JoinPath(read_only ? JoinPath(root, kReadOnlyFolder) : root, id);
}

absl::Status CheckInstance(std::string_view root, std::string_view id, const std::string& value) {
  if (absl::Status valid = CheckUserPath(root); !valid.ok()) return valid;
  if (id.empty() || id == kReadOnlyFolder || id.find('/') != std::string_view::npos) {
    return MakeError(Error::kInvalidArgument,
                     fmt::format("cannot register {} in {}: choose an id that is not empty, has no "
                                 "slash and is not \"{}\"",
                                 Quote(id), root, kReadOnlyFolder));
  }
  absl::Status valid = MakePut(RecordPath(root, id, false), value, {}).status();
  valid.Update(ValidatePath(RecordPath(root, id, true)));
  return valid;
}

// Only an ephemeral record says that an instance is up.
std::optional<Service> ServiceAt(const View::RowPtr& row, bool read_only) {
  if (!row || !Unerase<Versioned<std::string>>(row->value)->stat.ephemeral) return std::nullopt;
  return Service{row->bytes, read_only};
}

std::optional<Service> FindService(const View& view, std::string_view id) {
  // Both rows are taken at once, or a flip in between could hide both.
  const auto [read_only, writable] =
      view.FindBoth(RecordPath(view.root(), id, true), RecordPath(view.root(), id, false));
  if (auto service = ServiceAt(read_only, true)) return service;
  return ServiceAt(writable, false);
}

}  // namespace

// One instance's presence: a ResourceLock on one of two paths. It only ever acquires and releases,
// so that the lock stays the sole writer of its record. A flip changes its role between writable
// and read-only: FlipTo acquires the new role's path, and then releases the old role's. It belongs
// to the loop.
class Registrant : public std::enable_shared_from_this<Registrant> {
 public:
  Registrant(std::shared_ptr<StoreCore> core, std::string_view root, std::string_view id,
             std::string value)
      : core_(std::move(core)), root_(root), id_(id), value_(std::move(value)) {}

  // Any thread.
  StoreCore& core() const { return *core_; }
  bool read_only() const { return read_only_; }
  void Silence() { unregistered_ = true; }
  bool listed() const {
    const std::lock_guard lock(mutex_);
    return !unregistered_ && locks_[read_only_] && locks_[read_only_]->ValidToken();
  }

  Future<void> Register(RegisterOptions options) {
    const auto self = shared_from_this();
    const Time deadline = core_->DeadlineFor();
    // An earlier run may have left its record in the other role. Take that over, and then flip.
    const std::string other = RecordPath(root_, id_, !options.read_only);
    const Result<std::optional<Record>> found = co_await core_->Get(other, {.fresh = true});
    METASTORE_CO_CHECK(found);
    if (*found) {
      const absl::Status taken = co_await FlipTo(!options.read_only, options.takeover, deadline);
      METASTORE_CO_CHECK(taken);
    }
    const absl::Status moved = co_await FlipTo(options.read_only, options.takeover, deadline);
    METASTORE_CO_CHECK(moved);
    const Result<bool> beaten = co_await MustYield(deadline);
    METASTORE_CO_CHECK(beaten);
    if (!*beaten) co_return absl::OkStatus();
    // Should this fail, the store keeps trying.
    (void)co_await Unregister();
    co_return MakeError(Error::kLockBusy,
                        fmt::format("cannot register {} in {}: {}", id_, root_, kRivalFound));
  }

  Future<void> SetReadOnly(bool read_only) {
    const auto self = shared_from_this();
    const Time deadline = core_->DeadlineFor();
    const absl::Status entered = co_await turns_.Enter();
    METASTORE_CO_CHECK(entered);
    // No takeover: whoever has the other record now came after this instance.
    const std::uint64_t grants = grants_;
    const absl::Status moved = co_await FlipTo(read_only, false, deadline);
    if (grants != grants_) YieldToRival();
    turns_.Leave();
    co_return moved;
  }

  Future<void> Unregister() {
    const auto self = shared_from_this();
    Silence();
    observer_.Cancel();
    listeners_.clear();
    // Nothing heals or is created from now on, so a flip in flight ends soon.
    ReleaseAll().Detach();
    const absl::Status entered = co_await turns_.Enter();
    METASTORE_CO_CHECK(entered);
    turns_.Leave();
    co_return co_await ReleaseAll();
  }

  void OnExpired(std::shared_ptr<Relay<absl::Status>> relay) {
    std::erase_if(listeners_, [](const auto& other) { return !other->open(); });
    listeners_.push_back(std::move(relay));
    if (!expiry_.ok()) NotifyExpired();
  }

 private:
  Future<void> FlipTo(bool read_only, bool takeover, Time deadline) {
    if (ended()) co_return Ended();
    if (read_only != read_only_ || !locks_[read_only]) {
      const std::string path = RecordPath(root_, id_, read_only);
      const AcquireOptions options{.takeover = takeover,
                                   .timeout = deadline - core_->loop()->Now()};
      if (*options.timeout <= Duration::zero()) {
        co_return MakeError(Error::kTimeout, fmt::format("could not register {} in time", path));
      }
      const auto lock = std::make_shared<ResourceLockImpl>(core_, path, value_);
      std::erase_if(begun_, [](const auto& earlier) { return earlier->finished(); });
      begun_.push_back(lock);
      asked_for_[read_only] = true;
      const absl::Status granted = co_await lock->Acquire(options, nullptr);
      if (!granted.ok()) co_return unregistered_ ? Ended() : granted;
      Adopt(read_only, lock);
    }
    if (ended()) {
      Release(read_only).Detach();
      co_return Ended();
    }
    const absl::Status released = co_await Release(!read_only);
    if (released.ok()) co_return released;
    co_return Unsettled(fmt::format("{} is still listed in its old role too", id_), released);
  }

  void Adopt(bool read_only, const std::shared_ptr<ResourceLockImpl>& lock) {
    {
      const std::lock_guard guard(mutex_);
      locks_[read_only] = lock;
      read_only_ = read_only;
    }
    ++grants_;
    if (ended()) return;
    observer_ = lock->publisher().Observe(
        [this, token = lock->ValidToken()](const LockEvent& event) mutable {
          if (event.state == LockState::kLost) Expire(event.detail);
          if (event.state != LockState::kHeld || token == event.token) return;
          token = event.token;
          ++grants_;
          YieldToRival();
        });
    if (lock->state() == LockState::kLost) Expire("someone else took its record");
  }

  // No one lock covers both roles, so each grant is followed by a look at the other. Of two rivals
  // the later is sure to see the earlier, so whoever sees one yields. In a race both may see: the
  // read-only one yields at once, and the writable one only if the other stays.
  Future<bool> MustYield(Time deadline) {
    const bool read_only = read_only_;
    const std::string other = RecordPath(root_, id_, !read_only);
    const Time began = core_->loop()->Now();
    while (true) {
      const Result<std::optional<Record>> found = co_await core_->Get(other, {.fresh = true});
      METASTORE_CO_CHECK(found);
      if (!*found || !IsRival((*found)->stat, !read_only)) co_return false;
      Duration grace = kRivalGrace;
      // This store's own record may be an earlier registration's late put, about to be removed.
      if (read_only) grace = IsOfThisStore((*found)->stat) ? kRivalGrace / 2 : Duration::zero();
      if (core_->loop()->Now() >= std::min(deadline, began + grace)) co_return true;
      const absl::Status slept = co_await core_->Sleep(kRivalPoll);
      METASTORE_CO_CHECK(slept);
    }
  }

  bool IsOfThisStore(const Stat& stat) const {
    return stat.in_this_session || stat.created_by_self || core_->IsEarlierSession(stat.session);
  }

  // A record of this store, in a role that this instance has asked for, is no rival's: it is left
  // from one of this instance's own flips.
  bool IsRival(const Stat& stat, bool read_only) const {
    return stat.ephemeral && !(IsOfThisStore(stat) && asked_for_[read_only]);
  }

  // Looks until it has an answer, or a later grant looks in its place.
  Background YieldToRival() {
    const auto self = shared_from_this();
    const std::uint64_t grants = grants_;
    Backoff backoff(kRepairRetry);
    while (!ended() && grants == grants_) {
      const Result<bool> beaten = co_await MustYield(Time::max());
      if (beaten.ok()) {
        if (!*beaten || grants != grants_) break;
        Expire(kRivalFound);
        (void)co_await ReleaseAll();
        co_return;
      }
      const absl::Status slept = co_await core_->Sleep(backoff.Next(*core_->loop()));
      if (!slept.ok()) co_return;
    }
  }

  Future<void> ReleaseAll() {
    std::vector<Future<void>> releases;
    releases.reserve(begun_.size());
    // The latest first, or the release of one ahead of it would let it in.
    for (std::size_t i = begun_.size(); i-- > 0;) releases.push_back(begun_[i]->Release());
    return AllOf(std::move(releases));
  }

  Future<void> Release(bool read_only) {
    if (!locks_[read_only]) return Future<void>::Ready(absl::OkStatus());
    return locks_[read_only]->Release();
  }

  void Expire(std::string_view cause) {
    if (ended()) return;
    expiry_ = MakeError(Error::kLockLost,
                        fmt::format("the registration of {} in {} expired: {}", id_, root_, cause));
    NotifyExpired();
  }

  void NotifyExpired() {
    for (const auto& relay : std::exchange(listeners_, {})) {
      core_->callbacks()->PostUncounted([self = shared_from_this(), relay, cause = expiry_] {
        if (!self->unregistered_) relay->Call(cause);
      });
    }
  }

  bool ended() const { return unregistered_ || !expiry_.ok() || core_->closed(); }
  absl::Status Ended() const {
    if (!expiry_.ok()) return expiry_;
    return MakeError(Error::kLockLost,
                     fmt::format("{} is no longer registered in {}; register it anew", id_, root_));
  }

  const std::shared_ptr<StoreCore> core_;
  const std::string root_;
  const std::string id_;
  const std::string value_;

  Slots turns_;
  // Every lock that may have a record or yet make one, those that were never granted too.
  std::vector<std::shared_ptr<ResourceLockImpl>> begun_;
  std::array<bool, 2> asked_for_ = {};  // by `read_only`
  std::uint64_t grants_ = 0;
  Subscription observer_;
  absl::Status expiry_;
  std::vector<std::shared_ptr<Relay<absl::Status>>> listeners_;
  std::atomic<bool> unregistered_ = false;

  // Only the loop changes these. The lock that is not in use is kept, since a repeated flip waits
  // for its release again.
  mutable ForkSafeMutex mutex_;
  std::array<std::shared_ptr<ResourceLockImpl>, 2> locks_;  // by `read_only`
  std::atomic<bool> read_only_ = false;
};

}  // namespace internal

using internal::View;

Registration& Registration::operator=(Registration&& other) noexcept {
  Registration replaced(std::move(other));
  registrant_.swap(replaced.registrant_);
  return *this;
}

Registration::~Registration() {
  if (!registrant_) return;
  registrant_->Silence();
  // The task may free the registrant before Post returns.
  const std::shared_ptr<EventLoop> loop = registrant_->core().loop();
  loop->Post([registrant = std::move(registrant_)] { registrant->Unregister().Detach(); });
}

bool Registration::listed() const { return registrant_ && registrant_->listed(); }

bool Registration::read_only() const { return registrant_ && registrant_->read_only(); }

Future<void> Registration::SetReadOnly(bool read_only) const {
  if (!registrant_) {
    return Future<void>::Ready(MakeError(Error::kLockLost, "the registration is empty"));
  }
  return registrant_->core().Run(
      [registrant = registrant_, read_only] { return registrant->SetReadOnly(read_only); });
}

Subscription Registration::OnExpired(std::function<void(const absl::Status&)> listener) const {
  if (!registrant_) return {};
  const auto relay = registrant_->core().NewRelay(std::move(listener));
  registrant_->core().loop()->Post(
      [registrant = registrant_, relay] { registrant->OnExpired(relay); });
  return relay->Subscribe();
}

Future<void> Registration::Unregister() const {
  if (!registrant_) return Future<void>::Ready(absl::OkStatus());
  registrant_->Silence();
  return registrant_->core().RunAlways(
      [registrant = registrant_] { return registrant->Unregister(); });
}

std::map<std::string, Service> ServiceView::Services() const {
  std::map<std::string, Service> services;
  for (const auto& [path, row] : view_->rows()) {
    const std::string id(internal::NameOf(path));
    const bool read_only = path == internal::RecordPath(view_->root(), id, true);
    if (!read_only && path != internal::RecordPath(view_->root(), id, false)) continue;
    const std::optional<Service> service = internal::ServiceAt(row, read_only);
    if (service && (read_only || !services.contains(id))) services[id] = *service;
  }
  return services;
}

Future<void> ServiceView::Refresh() const {
  return view_->core().Run([view = view_] { return view->Refresh(); });
}

Subscription ServiceView::OnChange(Listener listener) const {
  // The view is alive whenever it calls a listener.
  return view_->Subscribe(
      [view = view_.get(), listener = std::move(listener), told = std::map<std::string, Service>()](
          const std::string& path, const View::RowPtr&, const View::RowPtr&) mutable {
        const std::string id(internal::NameOf(path));
        const std::optional<Service> now = internal::FindService(*view, id);
        const auto before = told.find(id);
        if (before == told.end() ? !now : before->second == now) return;
        if (now) {
          told[id] = *now;
        } else {
          told.erase(before);
        }
        listener(id, now);
      });
}

Future<Registration> ServiceRegistry::Register(std::string_view id, std::string value,
                                               RegisterOptions options) const {
  const auto& core = internal::StoreAccess::CoreOf(store_);
  if (absl::Status valid = internal::CheckInstance(path_, id, value); !valid.ok()) {
    return core->Refuse<Registration>(std::move(valid));
  }
  const std::size_t bytes = path_.size() + id.size() + value.size();
  auto registrant = std::make_shared<internal::Registrant>(core, path_, id, std::move(value));
  // After an error the handle is dropped, which releases whatever was acquired.
  auto enrol = [registrant, options] {
    return internal::After(registrant->Register(options), Registration(registrant));
  };
  return core->Run(std::move(enrol), bytes);
}

Future<ServiceView> ServiceRegistry::Watch() const {
  auto view = View::Make(store_, path_, View::Extent::kSubtree,
                         internal::DecodeAs<std::string, StringSerializer>);
  return view->core().Run([view] { return internal::After(view->Start(), ServiceView(view)); });
}

}  // namespace metastore
