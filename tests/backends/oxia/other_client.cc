#include "tests/backends/oxia/other_client.h"

#include <utility>

#include "conformance/fixture.h"

namespace metastore::testing {
namespace {

namespace pb = wire::oxia;

const std::string kOxiaService = "/io.oxia.proto.v1.OxiaClient/";

}  // namespace

OtherClient::OtherClient(std::string address)
    : address_(std::move(address)), client_(Must(internal::rpc::Client::Make(Credentials()))) {
  pb::AssignmentsRequest request;
  request.set_namespace_name("default");
  auto stream = client_->Listen(address_, kOxiaService + "GetShardAssignments",
                                request.SerializeAsString(), internal::rpc::CallOptions());
  shards_ = Must(internal::oxia::ParseAssignments(Must(stream.Read()).value(), "default"));
}

template <typename Reply, typename Request>
Reply OtherClient::Ask(int shard, const std::string& method, Request request) {
  request.set_shard(shards_.at(shard).shard);
  const auto answer = Must(client_->Call(
      address_, kOxiaService + method, request.SerializeAsString(), internal::rpc::CallOptions()));
  Must(internal::rpc::ToError(answer.status, address_));
  Reply reply;
  EXPECT_TRUE(reply.ParseFromString(answer.message));
  return reply;
}

int OtherClient::ShardOf(const std::string& key) const {
  int shard = 0;
  while (!shards_.at(shard).hashes.Contains(internal::oxia::HashOf(key))) ++shard;
  return shard;
}

Placement OtherClient::Away(const std::string& key, int steps) const {
  const int wanted = (ShardOf(key) + steps) % static_cast<int>(shards_.size());
  Placement placement;
  for (int i = 0; !placement.partition_key || ShardOf(*placement.partition_key) != wanted; ++i) {
    placement.partition_key = "group-" + std::to_string(i);
  }
  return placement;
}

void OtherClient::Put(const std::string& key, const std::string& value,
                      const Placement& placement) {
  pb::Put put;
  put.set_key(key);
  put.set_value(value);
  if (placement.partition_key) put.set_partition_key(*placement.partition_key);
  for (const Placement::IndexEntry& entry : placement.indexes) {
    pb::IndexEntry& added = *put.add_indexes();
    added.set_index(entry.index);
    added.set_key(entry.key);
  }
  Put(put);
}

void OtherClient::Put(const pb::Put& put) {
  pb::WriteRequest request;
  *request.add_puts() = put;
  const int shard = ShardOf(put.has_partition_key() ? put.partition_key() : put.key());
  EXPECT_EQ(Ask<pb::WriteReply>(shard, "Write", request).puts(0).outcome(), pb::OUTCOME_OK);
}

void OtherClient::Delete(const std::string& key, const Placement& placement) {
  pb::WriteRequest request;
  request.add_deletes()->set_key(key);
  const int shard = ShardOf(placement.partition_key.value_or(key));
  EXPECT_EQ(Ask<pb::WriteReply>(shard, "Write", request).deletes(0).outcome(), pb::OUTCOME_OK);
}

std::vector<std::string> OtherClient::Copies(const std::string& key) {
  pb::ReadRequest request;
  pb::Get& get = *request.add_gets();
  get.set_key(key);
  get.set_with_value(true);
  std::vector<std::string> copies;
  for (int shard = 0; shard < std::ssize(shards_); ++shard) {
    const pb::GetResult found = Ask<pb::ReadReply>(shard, "Read", request).results(0);
    if (found.outcome() != pb::OUTCOME_OK) continue;
    copies.push_back(std::to_string(shard) + "=" + found.value());
  }
  return copies;
}

std::vector<std::string> OtherClient::Listed(const std::string& index, const std::string& key) {
  pb::RangeRequest request;
  request.set_index(index);
  request.set_start(key);
  request.set_end(key + '\x02');
  std::vector<std::string> records;
  for (int shard = 0; shard < std::ssize(shards_); ++shard) {
    const auto reply = Ask<pb::ListReply>(shard, "List", request);
    records.insert(records.end(), reply.keys().begin(), reply.keys().end());
  }
  return records;
}

pb::Version OtherClient::VersionOf(const std::string& key) {
  pb::ReadRequest request;
  request.add_gets()->set_key(key);
  return Ask<pb::ReadReply>(ShardOf(key), "Read", request).results(0).version();
}

void OtherClient::EndSessionOf(const std::string& key) {
  pb::SessionRef request;
  request.set_session(VersionOf(key).session());
  Ask<pb::WriteReply>(ShardOf(key), "CloseSession", request);  // an empty message
}

std::vector<std::string> OtherClient::Sessions() {
  pb::RangeRequest request;
  request.set_start("__oxia/session/");
  request.set_end("__oxia/session//");
  request.set_with_internal_keys(true);
  std::vector<std::string> sessions;
  for (int shard = 0; shard < std::ssize(shards_); ++shard) {
    const auto reply = Ask<pb::ListReply>(shard, "List", request);
    for (const std::string& key : reply.keys()) sessions.push_back(std::to_string(shard) + key);
  }
  return sessions;
}

}  // namespace metastore::testing
