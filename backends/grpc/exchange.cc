#include "backends/grpc/exchange.h"

#include <thread>

namespace metastore::internal::rpc {
namespace {

constexpr std::size_t kReadAheadBytes = 1 << 20;

grpc::ByteBuffer ToBuffer(std::string bytes) {
  auto* owned = new std::string(std::move(bytes));
  const grpc::Slice slice(
      owned->data(), owned->size(), [](void* text) { delete static_cast<std::string*>(text); },
      owned);
  return {&slice, 1};
}

void MoveBytes(grpc::ByteBuffer& buffer, std::string& out) {
  std::vector<grpc::Slice> slices;
  if (!buffer.Dump(&slices).ok()) return;
  out.reserve(out.size() + buffer.Length());
  for (const grpc::Slice& slice : slices) {
    out.append(reinterpret_cast<const char*>(slice.begin()), slice.size());
  }
  buffer.Clear();
}

}  // namespace

void Step::Complete(bool ok) { Exchange::Complete(*this, ok); }

grpc::CompletionQueue& SharedQueue() {
  static grpc::CompletionQueue* const shared = [] {
    auto* queue = new grpc::CompletionQueue;
    std::thread([queue] {
      void* tag = nullptr;
      bool ok = false;
      while (queue->Next(&tag, &ok)) static_cast<Tag*>(tag)->Complete(ok);
    }).detach();
    return queue;
  }();
  return *shared;
}

Exchange::Exchange(std::optional<std::string> request) : single_request_(request.has_value()) {
  if (request) outbox_.push_back(*std::move(request));
}

void Exchange::Start(grpc::GenericStub& stub, const std::string& method, const CallOptions& options,
                     const std::string& token) {
  const std::lock_guard lock(mutex_);
  token_ = token;
  if (!token.empty()) context_.AddMetadata("authorization", "Bearer " + token);
  for (const auto& [name, value] : options.metadata) context_.AddMetadata(name, value);
  if (options.timeout) context_.set_deadline(std::chrono::system_clock::now() + *options.timeout);
  const bool corked = options.repeatable && single_request_;
  context_.set_initial_metadata_corked(corked);
  call_ = stub.PrepareCall(&context_, method, &SharedQueue());
  if (corked) {
    call_->StartCall(nullptr);
    OnStarted(true);
  } else {
    call_->StartCall(Begin(start_, &Exchange::OnStarted));
  }
}

void Exchange::Refuse(Status status) {
  status_ = std::move(status);
  ended_ = true;
  Deliver();
}

Future<std::optional<std::string>> Exchange::Read() {
  Promise<std::optional<std::string>> promise;
  auto future = promise.future();
  {
    const std::lock_guard lock(mutex_);
    reader_ = std::move(promise);
  }
  Deliver();
  return future;
}

void Exchange::Write(std::string message) {
  const std::lock_guard lock(mutex_);
  outbox_.push_back(std::move(message));
  WriteNext();
}

void Exchange::Cancel() {
  const std::lock_guard lock(mutex_);
  if (ended_ || cancelled_) return;
  cancelled_ = true;
  context_.TryCancel();
  ReadNext();
}

Status Exchange::status() {
  const std::lock_guard lock(mutex_);
  return status_;
}

void Exchange::Complete(Step& step, bool ok) {
  const std::shared_ptr<Exchange> self = step.exchange;
  {
    const std::lock_guard lock(self->mutex_);
    step.exchange.reset();
    ((*self).*step.done)(ok);
  }
  self->Deliver();
}

Tag* Exchange::Begin(Step& step, void (Exchange::*done)(bool)) {
  step.done = done;
  step.exchange = shared_from_this();
  return &step;
}

void Exchange::OnStarted(bool ok) {
  if (!ok) return Finish();
  open_ = true;
  WriteNext();
  ReadNext();
}

void Exchange::WriteNext() {
  if (!open_ || cancelled_ || write_failed_ || write_.exchange || outbox_.empty()) return;
  const grpc::ByteBuffer buffer = ToBuffer(std::move(outbox_.front()));
  outbox_.pop_front();
  ++status_.sent;
  grpc::WriteOptions options;
  if (single_request_) options.set_last_message();
  call_->Write(buffer, options, Begin(write_, &Exchange::OnWritten));
}

void Exchange::OnWritten(bool ok) {
  write_failed_ = !ok;
  WriteNext();
}

void Exchange::ReadNext() {
  if (!open_ || read_.exchange) return;
  if (unread_bytes_ >= kReadAheadBytes && !cancelled_) return;
  call_->Read(&incoming_, Begin(read_, &Exchange::OnRead));
}

void Exchange::OnRead(bool ok) {
  if (!ok) return Finish();
  if (whole_) {
    MoveBytes(incoming_, gathered_);
  } else {
    MoveBytes(incoming_, inbox_.emplace_back());
    unread_bytes_ += inbox_.back().size() + sizeof(std::string);
  }
  ReadNext();
}

void Exchange::Finish() {
  open_ = false;
  call_->Finish(&outcome_, Begin(finish_, &Exchange::OnFinished));
}

void Exchange::OnFinished(bool /*ok*/) {
  ended_ = true;
  status_.code = static_cast<Code>(outcome_.error_code());
  status_.message = outcome_.error_message();
  status_.details = outcome_.error_details();
  // A server may quote the token that it refuses.
  if (!token_.empty() && status_.message.find(token_) != std::string::npos) {
    status_.message = "(a message that quotes the token)";
  }
}

void Exchange::Deliver() {
  std::unique_lock lock(mutex_);
  if (whole_ && ended_) {
    Reply reply;
    reply.status = status_;
    reply.message = std::move(gathered_);
    auto promise = *std::exchange(whole_, std::nullopt);
    lock.unlock();
    promise.Set(std::move(reply));
  } else if (reader_ && (ended_ || !inbox_.empty())) {
    std::optional<std::string> message;
    if (!inbox_.empty()) {
      message = std::move(inbox_.front());
      inbox_.pop_front();
      unread_bytes_ -= message->size() + sizeof(std::string);
      ReadNext();
    }
    auto promise = *std::exchange(reader_, std::nullopt);
    lock.unlock();
    promise.Set(std::move(message));
  }
}

}  // namespace metastore::internal::rpc
