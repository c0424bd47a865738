#include "tests/backends/oxia/scripted_server.h"

#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "backends/grpc/client.h"
#include "backends/grpc/library_log.h"

namespace metastore::testing {
namespace {

namespace pb = wire::oxia;

class Reactor : public grpc::ServerGenericBidiReactor, public ScriptedCall {
 public:
  static Reactor* Start(ScriptedServer::Handler handler) {
    auto reactor = std::make_shared<Reactor>();
    reactor->self_ = reactor;
    reactor->handler_ = std::move(handler);
    reactor->StartRead(&reactor->incoming_);
    return reactor.get();
  }

  void Send(const google::protobuf::MessageLite& message) override {
    const grpc::Slice slice(message.SerializeAsString());
    const std::lock_guard lock(mutex_);
    if (!status_) outbox_.emplace_back(&slice, 1);
    Advance();
  }

  void Finish(int code, std::string message, std::string details) override {
    const std::lock_guard lock(mutex_);
    if (!status_) status_.emplace(static_cast<grpc::StatusCode>(code), message, details);
    Advance();
  }

 private:
  void OnReadDone(bool ok) override {
    grpc::Slice slice;
    if (!ok || !incoming_.DumpToSingleSlice(&slice).ok()) return;
    {
      const std::lock_guard lock(mutex_);
      if (!finished_) StartRead(&incoming_);
    }
    handler_(self_, std::string(slice.begin(), slice.end()));
  }

  void OnWriteDone(bool /*ok*/) override {
    const std::lock_guard lock(mutex_);
    outbox_.pop_front();
    writing_ = false;
    Advance();
  }

  void OnCancel() override { Finish(grpc::CANCELLED, "", ""); }
  void OnDone() override { self_.reset(); }

  void Advance() {
    if (writing_ || finished_) return;
    if (!outbox_.empty()) {
      writing_ = true;
      StartWrite(&outbox_.front());
    } else if (status_) {
      finished_ = true;
      grpc::ServerGenericBidiReactor::Finish(*status_);
    }
  }

  std::shared_ptr<Reactor> self_;
  ScriptedServer::Handler handler_;
  std::recursive_mutex mutex_;
  grpc::ByteBuffer incoming_;
  std::deque<grpc::ByteBuffer> outbox_;
  std::optional<grpc::Status> status_;
  bool writing_ = false;
  bool finished_ = false;
};

void Acknowledge(const CallPtr& call, const std::string& bytes) {
  pb::WriteRequest request;
  request.ParseFromString(bytes);
  pb::WriteReply reply;
  for (int i = 0; i < request.puts_size(); ++i) reply.add_puts()->mutable_version();
  for (int i = 0; i < request.deletes_size(); ++i) reply.add_deletes();
  call->Send(reply);
}

void FindNothing(const CallPtr& call, const std::string& bytes) {
  pb::ReadRequest request;
  request.ParseFromString(bytes);
  pb::ReadReply reply;
  for (int i = 0; i < request.gets_size(); ++i)
    reply.add_results()->set_outcome(pb::OUTCOME_NO_KEY);
  call->Send(reply);
}

void SendNothing(const CallPtr& call, const std::string& /*request*/) {
  call->Send(pb::ListReply());
}

void StartNotifications(const CallPtr& call, const std::string& bytes) {
  pb::NotificationsRequest request;
  request.ParseFromString(bytes);
  if (!request.has_after_offset()) call->Send(pb::NotificationBatch());
}

ScriptedServer::Handler ThenFinish(ScriptedServer::Handler handler) {
  return [handler = std::move(handler)](const CallPtr& call, const std::string& request) {
    handler(call, request);
    call->Finish();
  };
}

}  // namespace

class ScriptedServer::Service : public grpc::CallbackGenericService {
 public:
  struct Method {
    ScriptedServer::Handler handler;
    int count = 0;
    std::string last_request;
    CallPtr last_call;
  };

  grpc::ServerGenericBidiReactor* CreateReactor(
      grpc::GenericCallbackServerContext* context) override {
    return Reactor::Start(
        [this, name = context->method()](const CallPtr& call, const std::string& request) {
          if (!name.starts_with(prefix))
            return call->Finish(grpc::UNIMPLEMENTED, "unknown service");
          std::unique_lock lock(mutex);
          Method& method = methods[name.substr(prefix.size())];
          method = {method.handler, method.count + 1, request, call};
          const auto handler = method.handler;
          lock.unlock();
          handler(call, request);
        });
  }

  std::string prefix;
  std::string address;
  std::mutex mutex;
  std::map<std::string, Method> methods;
  std::unique_ptr<grpc::Server> server;
};

ScriptedServer::ScriptedServer(const std::string& service) : service_(std::make_unique<Service>()) {
  const Subscription quiet = internal::rpc::FollowLibraryLog(Log());
  service_->prefix = "/" + service + "/";
  On("GetShardAssignments",
     [this](const CallPtr& call, const std::string&) { call->Send(ShardTable(address())); });
  On("CreateSession", ThenFinish([](const CallPtr& call, const std::string&) {
       pb::CreateSessionReply reply;
       reply.set_session(7);
       call->Send(reply);
     }));
  for (const char* method : {"KeepAlive", "CloseSession", "List", "RangeScan"}) {
    On(method, ThenFinish(SendNothing));
  }
  On("Read", ThenFinish(FindNothing));
  On("Write", ThenFinish(Acknowledge));
  On("WriteStream", Acknowledge);
  On("GetNotifications", StartNotifications);

  int port = 0;
  service_->server = grpc::ServerBuilder()
                         .AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port)
                         .RegisterCallbackGenericService(service_.get())
                         .BuildAndStart();
  service_->address = "127.0.0.1:" + std::to_string(port);
}

ScriptedServer::~ScriptedServer() { service_->server->Shutdown(std::chrono::system_clock::now()); }

const std::string& ScriptedServer::address() const { return service_->address; }

ScriptedServer::Handler ScriptedServer::On(const std::string& method, Handler handler) {
  const std::lock_guard lock(service_->mutex);
  return std::exchange(service_->methods[method].handler, std::move(handler));
}

int ScriptedServer::Count(const std::string& method) const {
  const std::lock_guard lock(service_->mutex);
  return service_->methods[method].count;
}

std::string ScriptedServer::LastRequest(const std::string& method) const {
  const std::lock_guard lock(service_->mutex);
  return service_->methods[method].last_request;
}

CallPtr ScriptedServer::LastCall(const std::string& method) const {
  const std::lock_guard lock(service_->mutex);
  return service_->methods[method].last_call;
}

pb::Assignments ShardTable(const std::string& leader, int first_id, int shards) {
  pb::Assignments all;
  auto& entry = *all.add_namespaces();
  entry.set_name("default");
  entry.mutable_table()->set_router(pb::ShardTable::ROUTER_XXH3);
  const std::uint64_t width = (std::uint64_t{1} << 32) / shards;
  for (int i = 0; i < shards; ++i) {
    pb::Shard& shard = *entry.mutable_table()->add_shards();
    shard.set_id(first_id + i);
    shard.set_leader(leader);
    shard.mutable_hashes()->set_first(i * width);
    shard.mutable_hashes()->set_last((i + 1) * width - 1);
  }
  return all;
}

}  // namespace metastore::testing
