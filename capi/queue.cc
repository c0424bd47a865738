#include "capi/queue.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <limits>

#include "capi/handles.h"
#include "core/async.h"

namespace metastore::capi {

void Queue::Push(OutcomePtr outcome) {
  if (inherited()) return outcome->CloseHandles();
  std::unique_lock lock(mutex_);
  if (closed_) {
    lock.unlock();
    return outcome->CloseHandles();
  }
  if (outcome->backlog) ++outcome->backlog->size;
  waiting_.push_back(std::move(outcome));
  if (waiting_.size() > 1) return;
  lock.unlock();
  if (internal::MayBlock()) return Wake();
  // A loop completes a whole batch of calls in one task, so the taker is woken after that task. The
  // deleter does it, since a loop that is ending may destroy a task without running it.
  std::shared_ptr<void> wake(nullptr, [self = shared_from_this()](void*) { self->Wake(); });
  Executor::Current()->Post([wake = std::move(wake)] {});
}

void Queue::Wake() {
  const std::lock_guard lock(mutex_);
  if (!waiting_.empty()) eventfd_write(descriptor_, 1);
}

const std::vector<OutcomePtr>& Queue::Take(std::size_t most) {
  taken_.clear();
  const std::lock_guard lock(mutex_);
  if (waiting_.empty()) return taken_;
  for (; taken_.size() < most && !waiting_.empty(); waiting_.pop_front()) {
    const std::shared_ptr<Backlog>& backlog = waiting_.front()->backlog;
    if (backlog) --backlog->size;
    if (!backlog || backlog->wanted) taken_.push_back(std::move(waiting_.front()));
  }
  eventfd_t count = 0;
  if (waiting_.empty()) eventfd_read(descriptor_, &count);
  return taken_;
}

void Queue::Close() {
  std::deque<OutcomePtr> dropped;
  if (!inherited()) {
    const std::lock_guard lock(mutex_);
    closed_ = true;
    dropped.swap(waiting_);
  }
  close(descriptor_);
  for (const OutcomePtr& outcome : dropped) outcome->CloseHandles();
}

}  // namespace metastore::capi

using metastore::capi::Queue;

metastore_queue_t* metastore_queue_new() {
  const int descriptor = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
  if (descriptor < 0) return nullptr;
  try {
    return new metastore_queue{std::make_shared<Queue>(descriptor)};
  } catch (const std::bad_alloc&) {
    close(descriptor);
    errno = ENOMEM;
    return nullptr;
  }
}

int metastore_queue_descriptor(const metastore_queue_t* queue) {
  return queue ? queue->queue->descriptor() : -1;
}

size_t metastore_queue_take(metastore_queue_t* queue, metastore_result_t* results,
                            size_t result_size, size_t capacity, int64_t wait_ms) try {
  using Clock = std::chrono::steady_clock;
  pollfd readable = {metastore_queue_descriptor(queue), POLLIN, 0};
  if (readable.fd < 0 || results == nullptr || capacity == 0) return 0;
  if (result_size < sizeof *results) return 0;
  const Clock::time_point start = Clock::now();
  while (true) {
    const auto& taken = queue->queue->Take(capacity);
    char* next = reinterpret_cast<char*>(results);
    for (const auto& outcome : taken) {
      std::memcpy(next, static_cast<const metastore_result_t*>(outcome.get()), sizeof *results);
      std::memset(next + sizeof *results, 0, result_size - sizeof *results);
      next += result_size;
    }
    const int64_t waited =
        std::chrono::duration_cast<std::chrono::milliseconds>(Clock::now() - start).count();
    if (!taken.empty() || waited >= wait_ms) return taken.size();
    const int64_t left = std::min<int64_t>(wait_ms - waited, std::numeric_limits<int>::max());
    if (poll(&readable, 1, static_cast<int>(left)) < 0) return 0;
  }
} catch (const std::bad_alloc&) {
  // The results that were taken already would be lost, and their callers would wait for ever.
  std::terminate();
}

void metastore_queue_close(metastore_queue_t* queue) {
  if (queue == nullptr) return;
  queue->queue->Close();
  // The fork may have cut a change to its lists short.
  if (!queue->queue->inherited()) delete queue;
}
