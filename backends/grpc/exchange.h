// One gRPC call, and the thread that completes the steps of all calls.
#pragma once

#include <grpcpp/generic/generic_stub.h>

#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "backends/grpc/client.h"

namespace metastore::internal::rpc {

// What the shared queue hands back.
struct Tag {
  virtual ~Tag() = default;
  virtual void Complete(bool ok) = 0;
};

// One step of a call that gRPC is working on. It keeps the call alive until the step is done.
struct Step final : Tag {
  void Complete(bool ok) override;

  void (Exchange::*done)(bool ok) = nullptr;
  std::shared_ptr<Exchange> exchange;
};

// It lasts as long as the process, which also keeps gRPC from shutting down between sessions.
// gRPC's callback API would need no thread of ours, but its pollers doze for 100 ms when idle.
grpc::CompletionQueue& SharedQueue();

// One call of any shape. The loop and the queue's thread both drive it, under its mutex.
class Exchange : public std::enable_shared_from_this<Exchange> {
 public:
  // A call with a `request` sends nothing else.
  explicit Exchange(std::optional<std::string> request);

  // Before Start.
  void NoteTls(bool tls) { status_.tls = tls; }
  // Before Start: gathers all messages into one reply, in place of Read.
  Future<Reply> Gather() { return whole_.emplace().future(); }
  void Start(grpc::GenericStub& stub, const std::string& method, const CallOptions& options,
             const std::string& token);
  // In place of Start.
  void Refuse(Status status);

  // As in Stream.
  Future<std::optional<std::string>> Read();
  void Write(std::string message);
  void Cancel();
  Status status();

  // Runs on the queue's thread.
  static void Complete(Step& step, bool ok);

 private:
  Tag* Begin(Step& step, void (Exchange::*done)(bool));
  void OnStarted(bool ok);
  void WriteNext();
  void OnWritten(bool ok);
  void ReadNext();
  void OnRead(bool ok);
  void Finish();
  void OnFinished(bool ok);
  // Completes whichever future can be, outside the mutex.
  void Deliver();

  std::mutex mutex_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> call_;
  Step start_, write_, read_, finish_;
  const bool single_request_;
  bool open_ = false;
  bool write_failed_ = false;
  bool cancelled_ = false;
  bool ended_ = false;
  std::string token_;

  std::deque<std::string> outbox_;
  grpc::ByteBuffer incoming_;
  std::deque<std::string> inbox_;
  std::size_t unread_bytes_ = 0;
  std::optional<Promise<std::optional<std::string>>> reader_;
  std::string gathered_;
  std::optional<Promise<Reply>> whole_;
  grpc::Status outcome_;
  Status status_;
};

}  // namespace metastore::internal::rpc
