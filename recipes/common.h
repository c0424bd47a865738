// What the recipes share in getting from a user's thread to the loop and back.
#pragma once

#include <metastore/serializer.h>

#include <deque>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "core/store_core.h"

namespace metastore::internal {

// Refuses a path that is malformed or belongs to the library.
absl::Status CheckUserPath(std::string_view path);

// Whether `record` cannot be told from an implied parent, which some backends do not show.
bool IsBlank(const Record& record);

// What `decoder` makes of the record. An error or exception becomes kCorrupt, naming `path`.
absl::StatusOr<Erased> Decode(Decoder decoder, std::string_view path, const Record& record);

// kOutcomeUnknown, for a call that failed with `cause` after it may have changed something.
absl::Status Unsettled(std::string_view what, const absl::Status& cause);

// StoreCore::Watch into `subscription`, which must outlive the call. It completes when events
// start, and has the deadline of an ordinary call.
Future<void> StartWatch(StoreCore& core, std::string path,
                        std::function<void(const Event&)> listener, Subscription& subscription);

// As StoreCore::Run, for the shells that make their own futures.
template <typename T, typename Work>
void RunInto(StoreCore& core, Done<T> done, Work work) {
  if (absl::Status admitted = core.Admit(0); !admitted.ok()) return done(std::move(admitted));
  core.loop()->Post([core = core.shared_from_this(), done = std::move(done), work]() mutable {
    work().OnReady([core, done = std::move(done)](Result<T> result) mutable {
      core->Discharge(0);
      done(std::move(result));
    });
  });
}

// Gives `value` once `first` has succeeded.
template <typename T>
Future<T> After(Future<void> first, T value) {
  const absl::Status status = co_await std::move(first);
  METASTORE_CO_CHECK(status);
  co_return std::move(value);
}

// A pointer to `part` for users' handles. It keeps `store` open, and its last copy has the loop
// call the part's Stop. The part's own tasks use the plain pointer.
template <typename Part>
std::shared_ptr<Part> RunningWhileHeld(const Store& store, std::shared_ptr<Part> part) {
  Part* const address = part.get();
  struct Holder {
    Holder(Store open, std::shared_ptr<Part> running)
        : store(std::move(open)), part(std::move(running)) {}
    Holder(const Holder&) = delete;
    Holder& operator=(const Holder&) = delete;
    ~Holder() {
      StoreAccess::CoreOf(store)->loop()->Post([stopped = std::move(part)] { stopped->Stop(); });
    }

    Store store;
    std::shared_ptr<Part> part;
  };
  return {std::make_shared<Holder>(store, std::move(part)), address};
}

// Lets coroutines on the loop run one at a time, in the order of their arrival.
class Turns {
 public:
  // Completes when it is the caller's turn, which it must end with Leave.
  Future<void> Enter();
  void Leave();
  bool idle() const { return !taken_; }

 private:
  bool taken_ = false;
  std::deque<Promise<void>> waiting_;
};

}  // namespace metastore::internal
