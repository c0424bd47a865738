#include "migration/backup/line_sorter.h"

#include <metastore/error.h>

#include <algorithm>
#include <istream>
#include <map>
#include <ostream>
#include <utility>

namespace metastore::internal::backup {
namespace {

// In a run, each string has its size in front.
void AppendSized(Spool& run, std::string_view bytes) {
  const std::size_t size = bytes.size();
  run.Append({reinterpret_cast<const char*>(&size), sizeof size});
  run.Append(bytes);
}

bool ReadSized(std::istream& in, std::string& bytes) {
  std::size_t size = 0;
  if (!in.read(reinterpret_cast<char*>(&size), sizeof size)) return false;
  bytes.resize(size);
  return static_cast<bool>(in.read(bytes.data(), std::ssize(bytes)));
}

}  // namespace

absl::Status LineSorter::Add(std::string key, std::string line) {
  bytes_ += sizeof(Line) + key.capacity() + line.capacity();
  lines_.push_back({std::move(key), std::move(line)});
  return bytes_ < memory_bytes_ ? absl::OkStatus() : Spill();
}

absl::Status LineSorter::Spill() {
  std::ranges::stable_sort(lines_, {}, &Line::key);
  Spool& run = runs_.emplace_back(0);
  for (const Line& line : lines_) {
    AppendSized(run, line.key);
    AppendSized(run, line.text);
  }
  lines_.clear();
  bytes_ = 0;
  return run.Rewind();
}

absl::Status LineSorter::WriteTo(std::ostream& out) {
  if (!runs_.empty()) {
    const absl::Status spilled = Spill();
    return spilled.ok() ? MergeInto(out) : spilled;
  }
  std::ranges::stable_sort(lines_, {}, &Line::key);
  for (const Line& line : lines_) out << line.text;
  return absl::OkStatus();
}

absl::Status LineSorter::MergeInto(std::ostream& out) {
  // The key of each run's next line.
  std::multimap<std::string, std::istream*> heads;
  bool intact = true;
  const auto advance = [&](std::istream& run) {
    if (run.peek() == std::istream::traits_type::eof() && !run.bad()) return;
    std::string key;
    intact = intact && ReadSized(run, key);
    heads.emplace(std::move(key), &run);
  };
  for (Spool& run : runs_) advance(run.in());
  for (std::string text; intact && out && !heads.empty();) {
    std::istream& run = *heads.extract(heads.begin()).mapped();
    intact = ReadSized(run, text);
    if (intact) out << text;
    advance(run);
  }
  return intact ? absl::OkStatus() : MakeError(Error::kInternal, "cannot read a temporary file");
}

}  // namespace metastore::internal::backup
