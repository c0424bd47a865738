// Room on the disk that a folder sets aside, so that it can still be opened and deleted from once
// something has filled the rest. It is a file with nothing in it.
#pragma once

#include <absl/status/status.h>

#include <cstdint>
#include <string>
#include <utility>

namespace metastore::internal {

// Thread-safe, but only the folder's holder may resize it.
class DiskReserve {
 public:
  explicit DiskReserve(std::string folder) : folder_(std::move(folder)) {}

  // kOverloaded, with the figures, unless `bytes` fit on the disk beside the whole reserve.
  absl::Status CheckRoom(std::uint64_t bytes) const;
  // What is free on the disk, and the reserve too.
  std::uint64_t Room() const;

  // Makes the reserve as large as it can be, up to its full size, while `bytes` stay free.
  void LeaveFree(std::uint64_t bytes) const;
  void Release() const;

 private:
  std::string file() const { return folder_ + "/RESERVE"; }
  std::uint64_t size() const;

  std::string folder_;
};

}  // namespace metastore::internal
