#include "migration/backup/spool.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <metastore/error.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <system_error>
#include <utility>

#include "core/text.h"

namespace metastore::internal::backup {

void Spool::Append(std::string_view bytes) {
  if (!status_.ok()) return;
  if (!file_.is_open()) {
    held_ += bytes;
    if (held_.size() > memory_bytes_) OpenFile();
  } else if (!file_.write(bytes.data(), std::ssize(bytes))) {
    NoteError();
  }
}

void Spool::OpenFile() {
  const char* chosen = std::getenv("TMPDIR");
  folder_ = chosen != nullptr && *chosen != '\0' ? chosen : "/tmp";
  std::string name = folder_ + "/metastore-XXXXXX";
  const int descriptor = mkostemp(name.data(), O_CLOEXEC);
  if (descriptor < 0) return NoteError();
  file_.open(name, std::ios::in | std::ios::out | std::ios::binary);
  if (!file_.is_open()) NoteError();
  unlink(name.c_str());
  close(descriptor);
  Append(std::exchange(held_, {}));
}

void Spool::NoteError() {
  const std::string cause = ToLower(std::generic_category().message(errno));
  status_ = MakeError(Error::kInternal,
                      fmt::format("cannot write a temporary file in {}: {}; set TMPDIR to a folder "
                                  "with room for the dump",
                                  Quote(folder_), cause));
}

absl::Status Spool::Rewind() {
  memory_.str(std::move(held_));
  if (status_.ok() && file_.is_open() && !(file_.flush() && file_.seekg(0))) NoteError();
  return status_;
}

}  // namespace metastore::internal::backup
