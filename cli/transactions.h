#pragma once

#include <metastore/transaction.h>

#include <optional>
#include <vector>

#include "cli/arguments.h"

namespace metastore::cli {

// A transaction that is being collected from lines. Errors throw Failure.
class OpenTransaction {
 public:
  // Whether the command is one that a transaction collects.
  static bool Takes(const Arguments& arguments);

  void Add(const Context& context, const Arguments& arguments);
  // The rest of a transaction must not apply without a line that was meant to be part of it.
  void NoteRefusedLine(int line) { refused_line_ = refused_line_.value_or(line); }
  // Prints the results.
  void Commit(Context& context) const;

  std::size_t size() const { return lines_.size(); }

 private:
  Transaction transaction_;
  // The line of each operation.
  std::vector<int> lines_;
  std::optional<int> refused_line_;
};

}  // namespace metastore::cli
