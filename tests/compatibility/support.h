// The files of this folder are one program that uses every public name of release 0.1.0, as its
// users could. It compiles against that release's headers too. Never change it to suit a change in
// the library: if it stops compiling or passing, a user's program has broken.
#pragma once

#include <gtest/gtest.h>
#include <metastore/metastore.h>

#include <chrono>
#include <stdexcept>
#include <string>
#include <vector>

namespace metastore::release_0_1 {

using namespace std::chrono_literals;
using Names = std::vector<std::string>;

inline void Must(const absl::Status& status) {
  if (!status.ok()) throw std::runtime_error(MessageOf(status));
}

template <typename T>
T Must(absl::StatusOr<T> result) {
  Must(result.status());
  return *std::move(result);
}

template <typename T>
T Must(Future<T> future) {
  return Must(future.Get());
}

template <typename T>
Error Outcome(Future<T> future) {
  return ErrorOf(future.Get());
}

// Whether enumerators have the numbers 0, 1, 2 and so on, which a program may have stored.
template <typename... Enum>
constexpr bool CountUp(Enum... values) {
  int next = 0;
  return ((static_cast<int>(values) == next++) && ...);
}

}  // namespace metastore::release_0_1
