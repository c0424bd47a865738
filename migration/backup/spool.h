#pragma once

#include <absl/status/status.h>

#include <cstddef>
#include <fstream>
#include <sstream>
#include <string>
#include <string_view>

namespace metastore::internal::backup {

// Bytes that are written once and then read once. Past `memory_bytes` they go to a temporary file,
// which only this user can open and which has no name, since a dump may hold secrets.
class Spool {
 public:
  explicit Spool(std::size_t memory_bytes) : memory_bytes_(memory_bytes) {}

  // An error waits for Rewind.
  void Append(std::string_view bytes);

  // Ends the writing. If it succeeds, `in` reads from the start.
  absl::Status Rewind();
  std::istream& in() { return file_.is_open() ? static_cast<std::istream&>(file_) : memory_; }

 private:
  void OpenFile();
  void NoteError();

  const std::size_t memory_bytes_;
  std::string held_;
  std::istringstream memory_;
  std::string folder_;
  std::fstream file_;
  absl::Status status_;
};

}  // namespace metastore::internal::backup
