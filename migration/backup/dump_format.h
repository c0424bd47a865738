// The lines of a dump. docs/formats.md describes them.
#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <iosfwd>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

namespace metastore::internal {

struct DumpedRecord {
  std::string path;  // "/" has a sequence, but no value
  std::string value;
  std::int64_t next_sequence = 0;

  friend bool operator==(const DumpedRecord&, const DumpedRecord&) = default;
};

// Each ends with a line feed. The trailer counts the records other than "/".
std::string DumpHeader(std::string_view path, std::uint32_t epoch);
std::string DumpLine(const DumpedRecord& record);
std::string DumpTrailer(std::uint64_t records);

class DumpReader {
 public:
  explicit DumpReader(std::istream& in) : in_(in) {}

  // The next record, or nullopt after the trailer. kInvalidArgument names the line at fault.
  absl::StatusOr<std::optional<DumpedRecord>> Next();

  // Known once Next has been called.
  std::uint32_t epoch() const { return epoch_; }
  std::uint64_t records() const { return records_; }

 private:
  absl::StatusOr<std::optional<std::string_view>> NextLine();
  absl::StatusOr<std::optional<DumpedRecord>> Advance();

  std::istream& in_;
  std::unique_ptr<char[]> buffer_;
  std::uint64_t line_ = 0;
  std::uint64_t records_ = 0;
  std::uint32_t epoch_ = 0;
  bool started_ = false;
  bool ended_ = false;
};

}  // namespace metastore::internal
