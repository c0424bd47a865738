// Lists of calls that need no allocation, since each call holds its own links.
#pragma once

#include "core/call.h"

namespace metastore::internal {

// It does not keep its calls alive.
template <CallLinks Call::* kLinks>
class CallList {
 public:
  bool empty() const { return first_ == nullptr; }
  // Each is null if there is no such call.
  Call* first() const { return first_; }
  Call* last() const { return last_; }
  static Call* After(const Call& call) { return (call.*kLinks).next; }

  // Puts `call` ahead of `next`, or last if that is null.
  void Insert(Call& call, Call* next) {
    Call*& previous = PreviousOf(next);
    call.*kLinks = {previous, next};
    NextOf(previous) = &call;
    previous = &call;
  }
  void Remove(Call& call) {
    const auto [previous, next] = call.*kLinks;
    NextOf(previous) = next;
    PreviousOf(next) = previous;
  }

 private:
  Call*& NextOf(Call* call) { return call != nullptr ? (call->*kLinks).next : first_; }
  Call*& PreviousOf(Call* call) { return call != nullptr ? (call->*kLinks).previous : last_; }

  Call* first_ = nullptr;
  Call* last_ = nullptr;
};

// A call is in at most one queue, which keeps it alive.
class CallQueue {
 public:
  CallQueue() = default;
  CallQueue(const CallQueue&) = delete;
  CallQueue& operator=(const CallQueue&) = delete;
  ~CallQueue() {
    while (!empty()) Remove(front());
  }

  bool empty() const { return calls_.empty(); }
  Call& front() const { return *calls_.first(); }
  Call& back() const { return *calls_.last(); }

  // These take the call from the queue that it is in, if any.
  void PushBack(Call& call) {
    Adopt(call);
    calls_.Insert(call, nullptr);
  }
  void PushFront(Call& call) {
    Adopt(call);
    calls_.Insert(call, calls_.first());
  }
  // Gives a reference to the call, which may be the last.
  static CallRef Remove(Call& call) {
    CallRef reference(call);
    if (CallQueue* from = std::exchange(call.queue_, nullptr)) {
      from->calls_.Remove(call);
      --call.references_;
    }
    return reference;
  }

 private:
  void Adopt(Call& call) {
    if (CallQueue* from = std::exchange(call.queue_, this)) {
      from->calls_.Remove(call);
    } else {
      ++call.references_;
    }
  }

  CallList<&Call::in_queue_> calls_;
};

}  // namespace metastore::internal
