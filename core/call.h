// A call on its way from a Store or a recipe to the Dispatcher, and its answer on the way back.
#pragma once

#include <map>
#include <memory>
#include <span>
#include <utility>
#include <variant>

#include "core/requests.h"

namespace metastore::internal {

class Call;
class CallQueue;
class StoreCore;

// A counted reference to a Call. The count is not atomic: a call has one reference when it crosses
// to the loop, and belongs to the loop from then on.
class CallRef {
 public:
  CallRef() = default;
  explicit CallRef(Call& call);
  CallRef(const CallRef&) = delete;
  CallRef& operator=(const CallRef&) = delete;
  CallRef(CallRef&& other) noexcept : call_(std::exchange(other.call_, nullptr)) {}
  CallRef& operator=(CallRef&& other) noexcept {
    std::swap(call_, other.call_);
    return *this;
  }
  ~CallRef();

  Call& operator*() const { return *call_; }
  Call* operator->() const { return call_; }

 private:
  Call* call_ = nullptr;
};

// A call's place in a CallList.
struct CallLinks {
  Call* previous = nullptr;
  Call* next = nullptr;
};

struct FutureAccess {
  template <typename T>
  static Future<T> Of(std::shared_ptr<FutureState<T>> state) {
    return Future<T>(std::move(state));
  }
};

// A call, the state of its future and its places in the queues are one allocation. The type of the
// future says what the request is for:
//
//   ReadCall   void: wait for a session   optional<Record>: get   vector<string>: list
//   WriteCall  void: a user's delete      Written: any write      vector<Written>: a transaction
class Call {
 public:
  // `home` is as for a Promise. If the last reference goes first, the future gets kClosed.
  template <typename T, typename Request>
  static std::pair<CallRef, Future<T>> Make(Request request, std::shared_ptr<Executor> home);

  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  bool writes() const { return std::holds_alternative<WriteCall>(request_); }
  WriteCall& as_write() { return std::get<WriteCall>(request_); }
  const WriteCall& as_write() const { return std::get<WriteCall>(request_); }
  const ReadCall& as_read() const { return std::get<ReadCall>(request_); }
  const std::string& path() const { return writes() ? as_write().write.path : as_read().path; }
  // Those on which it keeps its place among other calls.
  std::span<const std::string> paths() const {
    return writes() ? as_write().paths() : std::span(&as_read().path, 1);
  }
  std::optional<Duration> timeout() const {
    return writes() ? as_write().timeout : as_read().options.timeout;
  }
  // What it counts for in a batch, and against the limit on pending bytes.
  std::size_t size() const { return writes() ? SizeOf(as_write()) : path().size(); }

  template <typename T>
  bool gives() const {
    return std::holds_alternative<FutureState<T>*>(reply_);
  }
  // Exactly one of these completes the future.
  template <typename T, typename Value>
  void Give(Value&& value) {
    FutureState<T>& state = *std::get<FutureState<T>*>(reply_);
    state.result = std::forward<Value>(value);
    state.MarkReady();
  }
  // `status` may be OK only if the call gives void.
  void End(const absl::Status& status);

  // For a user's call: the store that it is on its way to, and what Admission counted.
  std::shared_ptr<StoreCore> destination;
  std::optional<std::size_t> charge;

 private:
  friend class CallQueue;
  friend class CallRef;
  friend class Deadlines;
  friend class Dispatcher;
  friend class Turns;
  template <typename T>
  struct Block;

  template <typename T, typename Request>
  Call(FutureState<T>* reply, Request&& request)
      : reply_(reply), request_(std::forward<Request>(request)) {}
  ~Call() = default;
  void OnUnreferenced();

  std::variant<FutureState<void>*, FutureState<std::optional<Record>>*,
               FutureState<std::vector<std::string>>*, FutureState<Written>*,
               FutureState<std::vector<Written>>*>
      reply_;
  // Keeps the allocation while there is a CallRef. The future has a share of it too.
  std::shared_ptr<FutureCore> block_;
  int references_ = 0;

  bool done_ = false;
  bool sent_ = false;
  // It has the turn of each of its paths, or is waiting for `turns_awaited_` of them.
  bool joined_ = false;
  int turns_awaited_ = 0;
  CallQueue* queue_ = nullptr;
  CallLinks in_queue_;
  Time arrived_;
  Time deadline_;
  // Deadlines keeps it in one of these two places.
  CallLinks by_arrival_;
  std::optional<std::multimap<Time, Call*>::iterator> by_deadline_;

  std::variant<ReadCall, WriteCall> request_;
};

template <typename T>
struct Call::Block : FutureState<T> {
  template <typename Request>
  Block(std::in_place_t /*tag*/, Request&& request)
      : call(static_cast<FutureState<T>*>(this), std::forward<Request>(request)) {}

  Call call;
};

template <typename T, typename Request>
std::pair<CallRef, Future<T>> Call::Make(Request request, std::shared_ptr<Executor> home) {
  auto block = std::make_shared<Block<T>>(std::in_place, std::move(request));
  block->home = std::move(home);
  Call& call = block->call;
  call.block_ = block;
  return {CallRef(call), FutureAccess::Of<T>(std::move(block))};
}

inline CallRef::CallRef(Call& call) : call_(&call) { ++call.references_; }

inline CallRef::~CallRef() {
  if (call_ != nullptr && --call_->references_ == 0) call_->OnUnreferenced();
}

}  // namespace metastore::internal
