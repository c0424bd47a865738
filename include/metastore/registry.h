// Which instances of a service are up, and which of them take writes:
//
//   ServiceRegistry registry(store, "/available");
//   auto presence = registry.Register("node-1", "10.0.0.1:3181").Get();   // on each instance
//   auto nodes = registry.Watch().Get();                                  // on its clients
//   for (const auto& [id, node] : nodes->Services()) ...
#pragma once

#include <metastore/store.h>

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

namespace metastore {

namespace internal {
class Registrant;
class View;
}  // namespace internal

struct RegisterOptions {
  bool read_only = false;
  // Replace a record with the same id and value, as a restarted process must, without waiting for
  // its session to expire. If its process is alive after all, that registration expires.
  // Unlike a lock's, it is on by default: an id names one instance.
  bool takeover = true;
};
static_assert(std::is_trivially_copyable_v<RegisterOptions>);

// Keeps an instance listed until it is unregistered, expires or is destroyed. Its record is a
// ResourceLock, so it comes back by itself after a lost session or an outside delete. Move-only,
// and otherwise thread-safe. It does not keep its store open. An empty registration, such as a
// moved-from one, acts as unregistered.
class Registration {
 public:
  Registration() = default;
  Registration(Registration&&) noexcept = default;
  Registration& operator=(Registration&& other) noexcept;
  // Unregisters in the background.
  ~Registration();

  // Whether the instance is sure to be listed at this instant. See LockHandle::ValidToken.
  bool listed() const;
  bool read_only() const;

  // Flips the instance between the writable and the read-only role. The new record is made before
  // the old one goes. Calls apply in order, and do not disturb the expiry listener.
  //   kLockBusy:       someone else has the other record; nothing changed.
  //   kLockLost:       the registration has ended.
  //   kOutcomeUnknown: it has flipped, and the store is still trying to delete the old record.
  Future<void> SetReadOnly(bool read_only) const;

  // Calls `listener` once, on the callback executor, if someone else takes the record, or the id
  // in the other role, or already has. The registration has then ended for good. Nothing else calls
  // it: no outage, migration, Unregister or Close.
  Subscription OnExpired(std::function<void(const absl::Status& cause)> listener) const;

  // Ends the registration, and completes when its record is gone. It is idempotent. After an error
  // the store keeps trying, and another call waits again.
  Future<void> Unregister() const;

 private:
  friend class ServiceRegistry;
  explicit Registration(std::shared_ptr<internal::Registrant> registrant)
      : registrant_(std::move(registrant)) {}

  std::shared_ptr<internal::Registrant> registrant_;
};

struct Service {
  std::string value;
  bool read_only = false;

  friend bool operator==(const Service&, const Service&) = default;
};

// The registered instances, kept as a TableView is. One that is caught between writable and
// read-only counts as read-only. Thread-safe. Copies are one view, and keep the store open.
class ServiceView {
 public:
  // By id. From memory, during an outage too.
  std::map<std::string, Service> Services() const;

  // Catches up with every change that any client had completed before the call.
  Future<void> Refresh() const;

  // Calls `listener` on the callback executor: for each present instance, and then for each that
  // changes, with nullopt if it is gone. Quick changes to one may be reported as one.
  using Listener = std::function<void(const std::string& id, const std::optional<Service>& now)>;
  Subscription OnChange(Listener listener) const;

 private:
  friend class ServiceRegistry;
  explicit ServiceView(std::shared_ptr<internal::View> view) : view_(std::move(view)) {}

  std::shared_ptr<internal::View> view_;
};

// Names a registry. Cheap, copyable and thread-safe; it keeps the store open. Calls can fail as
// Store's do.
class ServiceRegistry {
 public:
  ServiceRegistry(Store store, std::string_view path) : store_(std::move(store)), path_(path) {}

  // Lists an instance. `value` is for its clients, such as its address.
  //   kLockBusy:        someone else has the id, writable or read-only.
  //   kInvalidArgument: `id` is not one segment of a path, or is "readonly".
  Future<Registration> Register(std::string_view id, std::string value,
                                RegisterOptions options = {}) const;

  // Completes once the view is filled.
  Future<ServiceView> Watch() const;

 private:
  Store store_;
  std::string path_;
};

}  // namespace metastore
