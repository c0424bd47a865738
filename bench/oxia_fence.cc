// What fencing costs an Oxia server: the rate of fenced puts over that of plain ones, by the size
// of the request. Requests are made beforehand and go to one shard, one at a time, so the client's
// own work does not dilute the difference. The two kinds take turns, and each figure is a median.
//
//   oxia_fence HOST:PORT     it writes below /bench-fence in the namespace "default"
#include <fmt/core.h>
#include <oxia.pb.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <string>
#include <vector>

#include "backends/grpc/client.h"
#include "backends/oxia/session.h"
#include "backends/oxia/write_request.h"

namespace metastore::internal::oxia {
namespace {

namespace pb = wire::oxia;
using Clock = std::chrono::steady_clock;

constexpr int kTurns = 201;
constexpr std::int64_t kVersion = 7;
const std::string kService = "/io.oxia.proto.v1.OxiaClient/";

template <typename T>
T Must(absl::StatusOr<T> result) {
  if (result.ok()) return *std::move(result);
  fmt::print(stderr, "oxia_fence: {}\n", MessageOf(result.status()));
  std::_Exit(1);
}

class Bench {
 public:
  explicit Bench(std::string address)
      : address_(std::move(address)), client_(Must(rpc::Client::Make(Credentials(), Log()))) {
    pb::AssignmentsRequest table;
    table.set_namespace_name("default");
    auto stream = client_->Listen(address_, kService + "GetShardAssignments",
                                  table.SerializeAsString(), rpc::CallOptions());
    const Assignment first =
        Must(ParseAssignments(Must(stream.Read().Get()).value_or(""), "default")).front();
    shard_.id = first.shard;
    shard_.hashes = first.hashes;

    pb::CreateSessionRequest request;
    request.set_shard(shard_.id);
    request.set_timeout_ms(300'000);
    pb::CreateSessionReply reply;
    reply.ParseFromString(Must(Call("CreateSession", request.SerializeAsString())));
    shard_.session = reply.session();
  }

  // Prints one row. Each put keeps its record's version, so that a request can be sent again.
  void Compare(std::size_t size) {
    std::vector<Mutation> blind;
    for (int n = 0; blind.size() < size; ++n) {
      Mutation put;
      put.key = fmt::format("/bench-fence/{}", n);
      put.value.assign(128, 'v');
      put.version = kVersion;
      if (shard_.hashes.Contains(HashOf(put.key))) blind.push_back(std::move(put));
    }
    std::vector<Mutation> conditional = blind;
    for (Mutation& put : conditional) put.expected_version = kVersion;
    const std::vector<std::string> requests = {Checked(blind, false), Checked(blind, true),
                                               Checked(conditional, false),
                                               Checked(conditional, true)};

    std::vector<std::vector<double>> micros(requests.size());
    for (int turn = 0; turn < kTurns; ++turn) {
      for (std::size_t i = 0; i < requests.size(); ++i) {
        const Clock::time_point start = Clock::now();
        Must(Call("Write", requests[i]));
        micros[i].push_back(
            std::chrono::duration<double, std::micro>(Clock::now() - start).count());
      }
    }
    for (std::vector<double>& times : micros) std::ranges::sort(times);
    const auto median = [&](std::size_t i) { return micros[i][kTurns / 2]; };
    fmt::print("| {} | {:.0f} | {:.2f} | {:.2f} |\n", size, median(2), median(2) / median(3),
               median(0) / median(1));
    Must(Call("KeepAlive", SessionRef(shard_, *shard_.session)));
  }

 private:
  absl::StatusOr<std::string> Call(const std::string& method, const std::string& request) {
    rpc::CallOptions options;
    options.repeatable = true;
    options.timeout = std::chrono::seconds(30);
    rpc::Reply reply = Must(client_->Call(address_, kService + method, request, options).Get());
    if (!reply.status.ok()) return rpc::ToError(reply.status, address_);
    return std::move(reply.message);
  }

  // The request, once it has been seen to succeed.
  std::string Checked(std::vector<Mutation> puts, bool fenced) {
    WriteRequest request(shard_);
    for (Mutation& put : puts) request.Add(put, fenced);
    for (Result<Meta>& result : request.Results(Call("Write", request.Serialize()))) Must(result);
    return request.Serialize();
  }

  const std::string address_;
  const std::unique_ptr<rpc::Client> client_;
  Shard shard_;
};

}  // namespace
}  // namespace metastore::internal::oxia

int main(int argc, char** argv) {
  if (argc != 2) {
    fmt::print(stderr, "usage: oxia_fence HOST:PORT\n");
    return 2;
  }
  metastore::internal::oxia::Bench bench(argv[1]);
  fmt::print("| Puts in a request | Plain, in microseconds | Fenced rate, by version | Blind |\n");
  fmt::print("|---:|---:|---:|---:|\n");
  for (const std::size_t size : {1, 2, 4, 8, 16, 64, 250}) bench.Compare(size);
}
