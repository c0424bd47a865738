#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <iosfwd>
#include <optional>
#include <string>
#include <vector>

#include "core/json.h"
#include "migration/backup/dump_format.h"
#include "migration/backup/spool.h"

namespace metastore::internal::backup {

// Reads every version of the format. kInvalidArgument names the line at fault.
class DumpReader {
 public:
  // Each line that is read also goes to `copy`, unless that is null.
  explicit DumpReader(std::istream& in, Spool* copy = nullptr) : in_(in), copy_(copy) {}

  // Call this first.
  absl::Status ReadHeader();
  // The next record, or nullopt after the trailer.
  absl::StatusOr<std::optional<DumpedRecord>> Next();

  const DumpHeader& header() const { return header_; }
  // These two cover the lines that have been read.
  std::uint64_t records() const { return records_; }
  const std::vector<Omission>& omissions() const { return omissions_; }

 private:
  absl::StatusOr<bool> ReadLine();
  absl::StatusOr<std::optional<Json>> NextObject();
  absl::StatusOr<std::optional<DumpedRecord>> Advance();
  absl::Status TakeTrailer(const Json& trailer);
  absl::Status AtLine(const absl::Status& error) const;

  std::istream& in_;
  Spool* const copy_;
  std::string line_;
  std::uint64_t line_number_ = 0;
  DumpHeader header_;
  bool started_ = false;
  bool ended_ = false;
  std::uint64_t records_ = 0;
  std::string last_path_;
  std::vector<Omission> omissions_;
};

}  // namespace metastore::internal::backup
