#pragma once

#include <metastore/store.h>

#include <string_view>

namespace metastore::internal::backup {

// The store that a restore writes to.
struct Target {
  Store store;
  // It takes access lists, and the dump's are to be restored.
  bool keeps_lists = false;
  // The credentials have no login, which interim lists need, so the store has one with a random
  // password. No later restore can use it.
  bool temporary_login = false;
};

// `has_lists` says that the dump has access lists, and that they are wanted.
absl::StatusOr<Target> OpenTarget(std::string_view url, Options options, bool has_lists);

}  // namespace metastore::internal::backup
