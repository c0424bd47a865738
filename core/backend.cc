// What backend.h defines for every backend.
#include <fmt/core.h>
#include <metastore/backend.h>

#include "core/path.h"
#include "core/text.h"

namespace metastore {
namespace {

absl::Status NoFences() { return MakeError(Error::kUnsupported, "this backend has no fences"); }

absl::Status NoAccessLists() {
  return MakeError(Error::kUnsupported, "this backend has no access lists");
}

absl::Status CheckCommonLimits(const RecordSize& record) {
  if (const absl::Status valid = ValidatePath(record.path); !valid.ok()) {
    return MakeError(Error::kUnsupported, MessageOf(valid));
  }
  if (record.value_bytes <= kMaxValueBytes) return absl::OkStatus();
  return MakeError(Error::kUnsupported, fmt::format("its value has {} bytes, and the limit is {}",
                                                    internal::FormatCount(record.value_bytes),
                                                    internal::FormatCount(kMaxValueBytes)));
}

}  // namespace

std::string MemberPath(SessionId session) {
  return fmt::format("{}/{:016x}", internal::kMembersPath, session);
}

Write Write::Put(std::string path, std::string value) {
  Write write;
  write.path = std::move(path);
  write.value = std::move(value);
  return write;
}

Write Write::Delete(std::string path) {
  Write write;
  write.path = std::move(path);
  write.remove = true;
  return write;
}

Future<std::vector<Result<Written>>> Backend::ApplyInPlace(std::vector<const Write*> writes) {
  std::vector<Write> copies;
  copies.reserve(writes.size());
  for (const Write* write : writes) copies.push_back(*write);
  return Apply(std::move(copies));
}

Future<std::vector<Result<std::vector<Written>>>> Backend::Commit(std::vector<WriteSet> /*sets*/) {
  co_return MakeError(Error::kUnsupported, "this backend has no transactions");
}

Future<void> Backend::Ping() { return Heartbeat(); }

Future<void> Backend::RaiseVersions(std::int64_t /*floor*/) { co_return absl::OkStatus(); }

Future<std::vector<Result<std::optional<Record>>>> Backend::GetFromTop(
    std::vector<std::string> /*paths*/) {
  co_return MakeError(Error::kUnsupported, "this backend cannot read outside its root");
}

Future<std::int64_t> Backend::Count(std::vector<std::string> /*skip*/) {
  co_return MakeError(Error::kUnsupported, "this backend cannot count its records");
}

Future<std::vector<std::string>> Backend::Restricted(std::vector<std::string> /*paths*/) {
  co_return std::vector<std::string>();
}

Future<void> Backend::CheckRoom(std::uint64_t /*records*/, std::uint64_t /*bytes*/) {
  co_return absl::OkStatus();
}

Future<std::vector<absl::Status>> Backend::CheckRecords(std::vector<RecordSize> records) {
  std::vector<absl::Status> statuses;
  statuses.reserve(records.size());
  for (const RecordSize& record : records) statuses.push_back(CheckCommonLimits(record));
  co_return statuses;
}

Future<std::vector<Result<AccessList>>> Backend::GetAccessLists(
    std::vector<std::string> /*paths*/) {
  co_return NoAccessLists();
}

Future<std::vector<absl::Status>> Backend::SetAccessLists(std::vector<AccessChange> /*changes*/) {
  co_return NoAccessLists();
}

Future<std::vector<std::uint32_t>> Backend::ShardStarts() {
  co_return std::vector<std::uint32_t>(1);
}

Future<std::string> Backend::ServerVersion() { co_return std::string(); }

Future<Diagnosis> Backend::Diagnose() { co_return Diagnosis(); }

Future<std::string> Backend::OpenFence() { co_return NoFences(); }
Future<void> Backend::CloseFence(std::string /*fence*/) { co_return NoFences(); }
Future<void> Backend::ShutOutFormerMembers() { co_return NoFences(); }
Future<void> Backend::ShutOutSession(SessionId /*session*/) { co_return NoFences(); }
Future<void> Backend::ContainWrites(bool /*contain*/) { co_return NoFences(); }

}  // namespace metastore
