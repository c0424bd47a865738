// A server of Oxia's protocol for what a real one cannot be made to do on cue.
#pragma once

#include <oxia.pb.h>

#include <functional>
#include <memory>
#include <string>

namespace metastore::testing {

// The server's side of one call. Thread-safe, and harmless once the call has ended.
class ScriptedCall {
 public:
  virtual ~ScriptedCall() = default;

  virtual void Send(const google::protobuf::MessageLite& message) = 0;
  virtual void Finish(int code = 0, std::string message = "", std::string details = "") = 0;
};

using CallPtr = std::shared_ptr<ScriptedCall>;

// Unless told otherwise it leads shard 0, which covers every hash. It holds no keys, acknowledges
// every write, and notifies of nothing. Thread-safe.
class ScriptedServer {
 public:
  // Called with each message of a call.
  using Handler = std::function<void(const CallPtr& call, const std::string& request)>;

  explicit ScriptedServer(const std::string& service = "io.oxia.proto.v1.OxiaClient");
  ~ScriptedServer();

  const std::string& address() const;
  std::string url() const { return "oxia://" + address(); }

  // Replaces what a method does, and gives what it did.
  Handler On(const std::string& method, Handler handler);

  // How many messages a method has received, the last of them, and its call.
  int Count(const std::string& method) const;
  std::string LastRequest(const std::string& method) const;
  CallPtr LastCall(const std::string& method) const;

 private:
  class Service;
  std::unique_ptr<Service> service_;
};

// A table that divides the hashes evenly among shards with consecutive ids, all led by `leader`.
wire::oxia::Assignments ShardTable(const std::string& leader, int first_id = 0, int shards = 1);

}  // namespace metastore::testing
