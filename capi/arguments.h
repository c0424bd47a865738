// Checks what a C caller passed, and turns it into C++ values. Each function throws a Refusal for a
// bad argument, which the functions in receiver.h catch before it can reach the caller.
#pragma once

#include <metastore/c.h>
#include <metastore/store.h>

#include <optional>
#include <stop_token>
#include <string>
#include <string_view>

#include "capi/handles.h"

namespace metastore::capi {

struct Refusal {
  absl::Status status;
};

[[noreturn]] void Refuse(std::string_view cause, Error kind = Error::kInvalidArgument);
// Inside a catch block: the error that stands for the exception.
absl::Status CaughtError();

// `what` names the argument, such as "the path".
std::string_view Text(const char* text, std::string_view what);
inline std::string_view Path(const char* path) { return Text(path, "the path"); }
std::string Value(const void* value, std::size_t size);
// Anything over a hundred years counts as that.
Duration Span(std::int64_t milliseconds, std::string_view what);
// Nullopt for METASTORE_FOREVER.
std::optional<Duration> WaitLimit(std::int64_t wait_ms);

// Copies the part of a caller's struct that this release knows. Both start with their size.
void CopySized(const void* given, void* copy, std::size_t known_size);

// What a call can take, beside the flags of c.h.
inline constexpr std::uint64_t kTakesTimeout = std::uint64_t{1} << 60;
inline constexpr std::uint64_t kTakesVersion = std::uint64_t{1} << 61;
inline constexpr std::uint64_t kTakesGuard = std::uint64_t{1} << 62;
inline constexpr std::uint64_t kTakesCancel = std::uint64_t{1} << 63;
inline constexpr std::uint64_t kTakenByPut =
    METASTORE_IF_ABSENT | METASTORE_EPHEMERAL | METASTORE_SEQUENTIAL | kTakesVersion;

class CallOptions {
 public:
  // Refuses whatever is set and is not among `taken`: a condition must never be ignored.
  CallOptions(const metastore_call_options_t* given, std::uint64_t taken);

  bool has(std::uint64_t flag) const { return (given_.flags & flag) != 0; }
  std::optional<Duration> timeout() const;
  std::optional<Version> version() const;
  std::stop_token cancel() const;
  PutOptions ForPut() const;
  DeleteOptions ForDelete() const { return {version(), timeout()}; }

  // Calls `write` with the lock or candidate that guards it, or else with the store.
  template <typename Write>
  auto WriteThrough(const metastore_store& store, Write write) const {
    CheckGuard(store);
    if (given_.lock) return write(given_.lock->held());
    if (given_.candidate) return write(given_.candidate->candidate);
    return write(store.store);
  }

 private:
  void CheckGuard(const metastore_store& store) const;

  metastore_call_options_t given_ = {};
};

ReadOptions ForRead(const metastore_call_options_t* given);

}  // namespace metastore::capi
