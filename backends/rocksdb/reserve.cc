#include "backends/rocksdb/reserve.h"

#include <metastore/error.h>

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <limits>
#include <tuple>

#include "core/text.h"

namespace metastore::internal {
namespace {

constexpr std::uint64_t kReserveBytes = 4 << 20;
// For what RocksDB and the file system write beside the data itself.
constexpr std::uint64_t kSlackBytes = 256 << 10;

}  // namespace

std::uint64_t DiskReserve::size() const {
  struct stat status{};
  return stat(file().c_str(), &status) == 0 ? status.st_size : 0;
}

std::uint64_t DiskReserve::Room() const {
  struct statvfs disk{};
  // Some file systems give no figures. There, a write finds out for itself.
  if (statvfs(folder_.c_str(), &disk) != 0 || disk.f_blocks == 0) {
    return std::numeric_limits<std::int32_t>::max();
  }
  return (geteuid() == 0 ? disk.f_bfree : disk.f_bavail) * disk.f_frsize + size();
}

absl::Status DiskReserve::CheckRoom(std::uint64_t bytes) const {
  const std::uint64_t room = Room();
  const std::uint64_t needed = bytes + kReserveBytes + kSlackBytes;
  if (room >= needed) return absl::OkStatus();
  return MakeError(Error::kOverloaded,
                   fmt::format("the disk of the folder \"{}\" is full: it lacks {} bytes for this; "
                               "make room on it (reads and deletes still work)",
                               Printable(folder_), FormatCount(needed - room)));
}

void DiskReserve::LeaveFree(std::uint64_t bytes) const {
  const std::uint64_t room = Room();
  const std::uint64_t before = size();
  const std::uint64_t wanted = std::min(room - std::min(room, bytes + kSlackBytes), kReserveBytes);
  if (wanted == before) return;
  const int fd = open(file().c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0644);
  if (fd < 0) return;
  // A quota can refuse what the disk's figures allow, after it has given all that was left.
  if (wanted < before || posix_fallocate(fd, 0, static_cast<off_t>(wanted)) != 0) {
    std::ignore = ftruncate(fd, static_cast<off_t>(std::min(wanted, before)));
  }
  close(fd);
}

void DiskReserve::Release() const { std::ignore = truncate(file().c_str(), 0); }

}  // namespace metastore::internal
