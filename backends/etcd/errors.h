// What etcd's errors mean.
#pragma once

#include <etcd.pb.h>
#include <metastore/error.h>

#include <string>
#include <string_view>

#include "backends/grpc/client.h"

namespace metastore::internal::etcd {

namespace pb = wire::etcd;

// Whether a request may have changed something when its reply is lost.
enum class Effect { kReads, kWrites };

// etcd gives one code to unlike errors, and its proxy drops the code. Its own clients tell errors
// apart by their words too.
bool Says(const rpc::Status& status, std::string_view words);
bool WantsLogin(const rpc::Status& status);
// Whether another member may do better.
bool BlamesMember(const rpc::Status& status);

// The error for a call to the member at `address`. `opened` says that the cluster has accepted the
// session's credentials before.
absl::Status Explain(const rpc::Status& status, const std::string& address, Effect effect,
                     bool opened);
absl::Status OverQuota(const std::string& address, Effect effect);
// Names the key in a refusal that may be for its sake. `verb` is "read" or "write".
absl::Status AboutKey(const absl::Status& error, std::string_view verb, std::string_view key);

bool IsOverQuota(const absl::Status& error);
// Whether a request for several keys may have failed over just one of them, or over their number.
bool IsWorthSplitting(const absl::Status& error);

// `effect`'s kind of error for a reply that is malformed.
absl::Status Unreadable(Effect effect);
absl::Status Parse(const std::string& bytes, google::protobuf::MessageLite& reply, Effect effect);

}  // namespace metastore::internal::etcd
