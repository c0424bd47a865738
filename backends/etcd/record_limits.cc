#include "backends/etcd/record_limits.h"

#include <fmt/core.h>

#include <string>

#include "backends/etcd/conditions.h"
#include "backends/etcd/plan.h"
#include "core/async.h"
#include "core/path.h"
#include "core/text.h"

namespace metastore::internal::etcd {
namespace {

// At least what the conditions of a put add to its request. They name the member record, the key
// twice, and the nearest ancestors.
std::size_t ConditionBytes(const Layout& layout, const std::string& path) {
  constexpr std::size_t kFraming = 24;
  std::size_t bytes = layout.Key(MemberPath(0)).size() + 2 * layout.Key(path).size() + 3 * kFraming;
  for (const std::string& key : AncestorKeys(layout, ParentOf(path))) {
    bytes += key.size() + kFraming;
  }
  return bytes;
}

// etcd does not tell its limit. This asks it with a put in a branch that is never taken.
Future<bool> TakesRequestOf(SessionContext session, std::size_t bytes) {
  const std::string key = session.connection->layout().Key(kFlushPath);
  Plan plan;
  plan.Require(Check::kAtVersion, key).set_version(-1);
  plan.Put(key, std::string(bytes, '\0'), 0);
  const auto reply = co_await session.connection->Transact(plan.txn(), Effect::kReads);
  if (ErrorOf(reply) == Error::kInvalidArgument) co_return false;
  METASTORE_CO_CHECK(reply);
  co_return true;
}

}  // namespace

Future<std::vector<absl::Status>> CheckRecords(SessionContext session,
                                               std::vector<RecordSize> records) {
  const Layout& layout = session.connection->layout();
  std::vector<absl::Status> statuses(records.size());
  std::size_t admitted = 0;
  for (std::size_t i = 0; i < records.size(); ++i) {
    const RecordSize& record = records[i];
    if (!record.path.starts_with('/') && !layout.prefix().empty()) {
      statuses[i] = MakeError(Error::kUnsupported,
                              "it does not start with a slash, so it needs a URL without a prefix");
      continue;
    }
    if (record.path.size() + record.value_bytes <= kMaxValueBytes) continue;
    const std::size_t bytes = record.value_bytes + ConditionBytes(layout, record.path);
    if (bytes <= admitted) continue;
    const Result<bool> fits = co_await TakesRequestOf(session, bytes);
    METASTORE_CO_CHECK(fits);
    if (*fits) {
      admitted = bytes;
    } else {
      statuses[i] = MakeError(
          Error::kUnsupported,
          fmt::format("its value has {} bytes, which etcd refuses; raise its --max-request-bytes",
                      FormatCount(record.value_bytes)));
    }
  }
  co_return statuses;
}

}  // namespace metastore::internal::etcd
