#include "capi/receiver.h"

#include <cstdio>

#include "capi/queue.h"

namespace metastore::capi {
namespace {

const metastore_receiver_t& Leading(const metastore_receiver_t* listener) {
  if (listener == nullptr || (!listener->callback && !listener->queue)) {
    Refuse("the listener has neither a callback nor a queue");
  }
  return *listener;
}

}  // namespace

Receiver::Receiver(const metastore_receiver_t& given)
    : callback_(given.callback),
      context_(given.context),
      queue_(given.queue ? given.queue->queue : nullptr) {}

void Receiver::Deliver(OutcomePtr outcome) const {
  outcome->context = context_;
  if (queue_) return queue_->Push(std::move(outcome));
  if (!callback_) return outcome->CloseHandles();
  callback_(context_, outcome.get());
}

Reply::Reply(const metastore_receiver_t& then, const Origin* origin) : receiver_(then) {
  if (!receiver_.calls_back() || !origin || origin->core->callbacks()->inherited()) return;
  callbacks_ = origin->core->callbacks();
  unfinished_ = origin->unfinished.lock();
}

void Reply::Send(OutcomePtr outcome) && {
  if (callbacks_) {
    return callbacks_->Post(
        [receiver = std::move(receiver_), unfinished = std::move(unfinished_),
         outcome = std::move(outcome)]() mutable { receiver.Deliver(std::move(outcome)); });
  }
  try {
    receiver_.Deliver(std::move(outcome));
  } catch (...) {
    // There is no store whose log could have it.
    std::fprintf(stderr, "metastore: a callback threw an %s\n", MessageOf(CaughtError()).c_str());
  }
}

Listener::Listener(const metastore_receiver_t* given) : receiver_(Leading(given)) {}

void Listener::Send(OutcomePtr event) const {
  if (receiver_.queued()) event->backlog = backlog_;
  receiver_.Deliver(std::move(event));
}

Executor* CompletingThread() {
  struct AtOnce final : Executor {
    void Post(Task task) override { task(); }
  };
  // Never destroyed, since calls may still complete during exit.
  static const auto* const executor = new std::shared_ptr<Executor>(std::make_shared<AtOnce>());
  return executor->get();
}

}  // namespace metastore::capi

void metastore_subscription_close(metastore_subscription_t* subscription) {
  if (subscription) subscription->backlog->wanted = false;
  delete subscription;
}
