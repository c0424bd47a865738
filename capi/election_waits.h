// Waits for a candidate's election that can time out or be cancelled. Thread-safe.
#pragma once

#include <metastore/election.h>

#include <functional>
#include <memory>
#include <optional>
#include <stop_token>
#include <vector>

#include "core/store_core.h"

namespace metastore::capi {

// Candidate::Elected cannot be withdrawn, and counts as a pending call. So all waits share one, and
// a follower that asks again every second does not fill the store's queue.
class ElectionWaits : public std::enable_shared_from_this<ElectionWaits> {
 public:
  explicit ElectionWaits(std::shared_ptr<internal::StoreCore> core) : core_(std::move(core)) {}

  Future<Token> Add(const Candidate& candidate, std::optional<Duration> limit,
                    std::stop_token cancel);

 private:
  // Belongs to the loop, once Add has posted it there.
  struct Wait {
    explicit Wait(std::shared_ptr<Executor> home) : promise(std::move(home)) {}

    Promise<Token> promise;
    EventLoop::TimerId timer = 0;
    std::optional<std::stop_callback<std::function<void()>>> on_cancel;
  };

  void Arm(const std::shared_ptr<Wait>& wait, std::optional<Duration> limit,
           std::stop_token cancel);
  void End(const std::shared_ptr<Wait>& wait, const Result<Token>& result);
  void EndAll(const Result<Token>& result);

  const std::shared_ptr<internal::StoreCore> core_;

  internal::ForkSafeMutex mutex_;
  std::vector<std::shared_ptr<Wait>> waits_;
  bool asked_ = false;  // a call of Elected is pending
};

}  // namespace metastore::capi
