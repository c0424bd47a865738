// Turns mutations into one WriteRequest for one shard, and its reply into their results.
//
// Oxia has one condition that is not on the key itself: a put under a session is refused once that
// session is gone. It applies the puts of a request in order, then the deletes, in one commit. So a
// mutation is fenced by sending it as two operations:
//
//   1. an empty put of the key under the fencing session, with the mutation's own condition, which
//      gives the record kPassingVersion;
//   2. the mutation itself, which expects that version.
//
// If the session is gone, both are refused. If not, the second replaces all that the first stored,
// so no reader or watcher sees the first. A version that is overridden is not drawn from the
// shard's counter, so the record gets the same version as it would without the fence.
#pragma once

#include <oxia.pb.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "backends/oxia/keyspace.h"

namespace metastore::internal::oxia {

Meta TakeMeta(wire::oxia::Version& version);

class WriteRequest {
 public:
  explicit WriteRequest(const Shard& shard);

  // Takes the value of `mutation`, which must outlive this. Without a fence of its own, it is
  // fenced by our session if `in_session`.
  void Add(Mutation& mutation, bool in_session);
  std::string Serialize() const { return request_.SerializeAsString(); }

  // One result for each call of Add.
  std::vector<Result<Meta>> Results(const Result<std::string>& bytes) const;

 private:
  static constexpr int kNone = -1;

  // Where the operations of a mutation stand among the request's puts and deletes.
  struct Operations {
    const Mutation* mutation = nullptr;
    int fencing_put = kNone;
    int main = kNone;
  };

  wire::oxia::Put& AddFencingPut(const Mutation& mutation, std::int64_t session);
  int AddPut(Mutation& mutation, std::optional<std::int64_t> expected_version);
  int AddDelete(const std::string& key, std::optional<std::int64_t> expected_version);
  static Result<Meta> ResultOf(const Operations& operations, wire::oxia::WriteReply& reply);

  const std::int64_t shard_;
  const std::int64_t session_;
  wire::oxia::WriteRequest request_;
  std::vector<Operations> added_;
};

}  // namespace metastore::internal::oxia
