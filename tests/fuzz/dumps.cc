#include "tests/fuzz/dumps.h"

#include <sstream>
#include <stdexcept>
#include <utility>

#include "core/text.h"
#include "migration/backup/dump_reader.h"

namespace metastore::testing {
namespace dumps {
namespace {

using namespace internal::backup;

void Expect(bool holds, const char* property) {
  if (!holds) throw std::logic_error(property);
}

// The dump in `in`, as this release would write it.
absl::StatusOr<std::string> Rewrite(std::istream& in, Spool* copy = nullptr) {
  DumpReader reader(in, copy);
  if (absl::Status status = reader.ReadHeader(); !status.ok()) return status;
  std::string text = HeaderLine(reader.header());
  std::string last_path;
  std::uint64_t records = 0;
  while (true) {
    const auto record = reader.Next();
    if (!record.ok()) return record.status();
    if (!*record) break;
    const DumpedRecord& read = **record;
    Expect(!read.acl || (reader.header().acls && !read.acl->empty()), "lists are announced");
    Expect(!read.null_value || read.value.empty(), "a null value is empty");
    // Only format 1 lets a path repeat.
    if (std::exchange(last_path, read.path) == read.path) continue;
    text += RecordLine(read);
    records += read.path == "/" ? 0 : 1;
  }
  for (const Omission& omission : reader.omissions()) text += OmissionLine(omission);
  return text + TrailerLine(records);
}

absl::StatusOr<std::string> RewriteText(const std::string& text, Spool* copy = nullptr) {
  std::istringstream in(text);
  return Rewrite(in, copy);
}

bool Check(std::string_view input) {
  Spool copy(input.size() + 1);
  const auto text = RewriteText(std::string(input), &copy);
  if (!text.ok()) {
    const std::string message = MessageOf(text.status());
    Expect(ErrorOf(text) == Error::kInvalidArgument, "the error is of the promised kind");
    Expect(internal::Printable(message) == message, "the error is printable");
    Expect(message.starts_with("line "), "the error names a line");
    return false;
  }
  Expect(RewriteText(*text) == text, "a dump reads back");
  Expect(copy.Rewind().ok() && Rewrite(copy.in()) == text, "the copy of a pipe reads alike");
  const std::string cut = text->substr(0, text->rfind('\n', text->size() - 2) + 1);
  Expect(!RewriteText(cut).ok(), "a dump without its last line is refused");
  return true;
}

constexpr const char* kFormatOne = R"({"format":"metastore-dump","version":1,"epoch":1,"root":"/"}
{"path":"/a","value":"text","next_sequence":3}
{"path":"/a/b","value_base64":"AP8="}
{"end":true,"records":2}
)";

constexpr const char* kWithLists =
    R"({"format":"metastore-dump","version":2,"epoch":1,"acls":true,"own_acl":["sasl:a:rw"]}
{"path":"/","value":"own","next_sequence":3}
{"path":"/a","value":null,"acl":["digest:ops:aGFzaA==:cdrwa","world:anyone:"]}
{"omitted":"/b","because":"unreadable"}
{"path":"/c","value":"","acl":"hidden"}
{"end":true,"records":2}
)";

constexpr const char* kWithPlacements =
    R"({"format":"metastore-dump","version":2,"epoch":0,"root":"/","shards":[0,2147483648]}
{"key":"/a/","value":"1","partition_key":"metastore-1","guessed_key":true}
{"key_base64":"L/8=","value_base64":"AP8=","indexes":[{"index":"team","key":"red"}]}
{"end":true,"records":2}
)";

}  // namespace
}  // namespace dumps

Parser DumpParser() {
  return {"dumps", dumps::Check, {dumps::kFormatOne, dumps::kWithLists, dumps::kWithPlacements}};
}

}  // namespace metastore::testing
