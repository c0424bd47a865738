// Lists of coroutines that wait on one loop. Waking one posts it, and so never re-enters the waker.
#pragma once

#include <metastore/future.h>

#include <cstddef>
#include <list>
#include <utility>

namespace metastore::internal {

// Those who wait for one result, in the order of their arrival.
template <typename T = void>
class WaitList {
 public:
  Future<T> Add() { return waiting_.emplace_back().future(); }
  void Add(Promise<T> promise) { waiting_.push_back(std::move(promise)); }
  std::size_t size() const { return waiting_.size(); }
  bool empty() const { return waiting_.empty(); }

  void Complete(const Result<T>& result = absl::OkStatus()) {
    for (Promise<T>& promise : std::exchange(waiting_, {})) promise.Set(result);
  }
  // The list must not be empty.
  void CompleteFirst(Result<T> result = absl::OkStatus()) {
    Promise<T> first = std::move(waiting_.front());
    waiting_.pop_front();
    first.Set(std::move(result));
  }

 private:
  std::list<Promise<T>> waiting_;
};

// Lets so many coroutines run at a time, in the order of their arrival.
class Slots {
 public:
  explicit Slots(std::size_t count = 1) : count_(count) {}

  // Completes when the caller has a slot, which it must give back with Leave.
  Future<void> Enter() {
    return ++entered_ <= count_ ? Future<void>::Ready(absl::OkStatus()) : waiting_.Add();
  }
  // Takes a slot if one is free now.
  bool TryEnter() {
    if (entered_ >= count_) return false;
    ++entered_;
    return true;
  }
  void Leave() {
    if (entered_-- > count_) waiting_.CompleteFirst();
  }
  bool idle() const { return entered_ == 0; }

 private:
  const std::size_t count_;
  std::size_t entered_ = 0;  // running or waiting
  WaitList<> waiting_;
};

}  // namespace metastore::internal
