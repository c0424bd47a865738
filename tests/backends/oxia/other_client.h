// A blocking client that routes keys as Oxia's own do, and can look at each shard by itself.
#pragma once

#include <metastore/backend.h>

#include <oxia.pb.h>

#include <memory>
#include <string>
#include <vector>

#include "backends/grpc/client.h"
#include "backends/oxia/protocol.h"

namespace metastore::testing {

// For the namespace "default" of one server. A failed call ends the test.
class OtherClient {
 public:
  explicit OtherClient(std::string address);

  // A placement whose partition key leads `steps` shards further than `key` itself would.
  Placement Away(const std::string& key, int steps = 1) const;
  int ShardOf(const std::string& key) const;

  void Put(const std::string& key, const std::string& value, const Placement& placement = {});
  void Put(const wire::oxia::Put& put);
  void Delete(const std::string& key, const Placement& placement = {});

  // "SHARD=VALUE" for each shard that has the key.
  std::vector<std::string> Copies(const std::string& key);
  // The records that `index` has under `key`, on all shards.
  std::vector<std::string> Listed(const std::string& index, const std::string& key);

  // Ends the session of an ephemeral record, as its expiry would: on that record's shard alone.
  void EndSessionOf(const std::string& key);
  // The keys of all sessions, each after its shard's number.
  std::vector<std::string> Sessions();
  wire::oxia::Version VersionOf(const std::string& key);

 private:
  template <typename Reply, typename Request>
  Reply Ask(int shard, const std::string& method, Request request);

  const std::string address_;
  const std::unique_ptr<internal::rpc::Client> client_;
  std::vector<internal::oxia::Assignment> shards_;
};

}  // namespace metastore::testing
