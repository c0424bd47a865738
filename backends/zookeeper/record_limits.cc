#include "backends/zookeeper/record_limits.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/text.h"

namespace metastore::internal::zk {
namespace {

// ValidatePath has ZooKeeper's rules, and a limit on the length that ZooKeeper lacks.
absl::Status CheckName(std::string_view path) {
  if (path.size() <= kMaxPathBytes || !path.starts_with('/')) return ValidatePath(path);
  absl::Status status;
  for (std::string_view rest = path; status.ok() && !rest.empty();) {
    const std::string_view segment = rest.substr(0, rest.find('/', 1));
    status = ValidatePath(segment.size() > 1 ? segment : path);
    rest.remove_prefix(segment.size());
  }
  return status;
}

}  // namespace

Future<std::vector<absl::Status>> CheckRecords(ZooKeeperSession& session, const Chroot& chroot,
                                               std::vector<RecordSize> records) {
  std::vector<absl::Status> statuses;
  statuses.reserve(records.size());
  std::size_t admitted = 0;
  for (const RecordSize& record : records) {
    std::string fault = MessageOf(CheckName(record.path));
    if (chroot.IsSystem(record.path)) fault = "that subtree belongs to ZooKeeper; use a chroot";
    const std::size_t path_bytes = chroot.size() + record.path.size();
    const std::size_t bytes = BytesOfSet(path_bytes, record.value_bytes);
    if (fault.empty() && bytes > admitted) {
      const Result<bool> fits = co_await session.request_limit()->Admits(bytes);
      METASTORE_CO_CHECK(fits);
      if (*fits) {
        admitted = bytes;
      } else {
        fault = fmt::format(
            "its value has {} bytes, which ZooKeeper refuses; raise jute.maxbuffer on its servers",
            FormatCount(record.value_bytes));
      }
    }
    statuses.push_back(fault.empty() ? absl::OkStatus() : MakeError(Error::kUnsupported, fault));
  }
  co_return statuses;
}

}  // namespace metastore::internal::zk
