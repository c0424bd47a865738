#include "capi/arguments.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>
#include <new>
#include <system_error>

#include "core/resources.h"
#include "core/text.h"

namespace metastore::capi {
namespace {

constexpr std::chrono::milliseconds kLongestSpan = std::chrono::hours(24 * 365 * 100);
// A larger size is no struct of any release, but one that was never set.
constexpr std::size_t kLargestStruct = 4096;

constexpr std::pair<std::uint64_t, std::string_view> kOptionNames[] = {
    {METASTORE_FRESH, "METASTORE_FRESH"},
    {METASTORE_IF_ABSENT, "METASTORE_IF_ABSENT"},
    {METASTORE_EPHEMERAL, "METASTORE_EPHEMERAL"},
    {METASTORE_SEQUENTIAL, "METASTORE_SEQUENTIAL"},
    {METASTORE_TAKEOVER, "METASTORE_TAKEOVER"},
    {kTakesTimeout, "timeout_ms"},
    {kTakesVersion, "if_version"},
    {kTakesGuard, "a lock or candidate"},
    {kTakesCancel, "cancel"},
};
constexpr std::uint64_t kAllFlags = METASTORE_TAKEOVER * 2 - 1;

[[noreturn]] void RefuseNewer() {
  Refuse("the options set something that this library does not know; install a later release",
         Error::kUnsupported);
}

}  // namespace

void Refuse(std::string_view cause, Error kind) { throw Refusal{MakeError(kind, cause)}; }

absl::Status CaughtError() {
  try {
    throw;
  } catch (const Refusal& refusal) {
    return refusal.status;
  } catch (const std::system_error& error) {
    return internal::OutOfResources(error);
  } catch (...) {
    return internal::CurrentExceptionAsStatus();
  }
}

std::string_view Text(const char* text, std::string_view what) {
  if (text == nullptr) Refuse(fmt::format("{} is NULL", what));
  return text;
}

std::string Value(const void* value, std::size_t size) {
  if (size == 0) return {};
  if (value == nullptr) Refuse("the value is NULL, and its size is not 0");
  if (size > kMaxValueBytes) {
    Refuse(fmt::format("the value has {} bytes, and the limit is {}", internal::FormatCount(size),
                       internal::FormatCount(kMaxValueBytes)));
  }
  return {static_cast<const char*>(value), size};
}

Duration Span(std::int64_t milliseconds, std::string_view what) {
  if (milliseconds < 0) Refuse(fmt::format("{} is {}, and cannot be negative", what, milliseconds));
  return std::min(std::chrono::milliseconds(milliseconds), kLongestSpan);
}

std::optional<Duration> WaitLimit(std::int64_t wait_ms) {
  if (wait_ms == METASTORE_FOREVER) return std::nullopt;
  return Span(wait_ms, "wait_ms");
}

// Once a struct has grown, the smallest size must stay that of its first release.
void CopySized(const void* given, void* copy, std::size_t known_size) {
  if (given == nullptr) return;
  const std::size_t size = *static_cast<const std::size_t*>(given);
  if (size < known_size || size > kLargestStruct) {
    Refuse(fmt::format("the options' size is {}; set it to the sizeof their struct", size));
  }
  const char* bytes = static_cast<const char*>(given);
  if (std::any_of(bytes + known_size, bytes + size, [](char byte) { return byte != 0; })) {
    RefuseNewer();
  }
  std::memcpy(copy, given, known_size);
}

CallOptions::CallOptions(const metastore_call_options_t* given, std::uint64_t taken) {
  if (given == nullptr) return;
  CopySized(given, &given_, sizeof given_);
  if ((given_.flags & ~kAllFlags) != 0) RefuseNewer();
  std::uint64_t set = given_.flags;
  if (given_.timeout_ms != 0) set |= kTakesTimeout;
  if (given_.if_version) set |= kTakesVersion;
  if (given_.lock || given_.candidate) set |= kTakesGuard;
  if (given_.cancel) set |= kTakesCancel;
  for (const auto& [option, name] : kOptionNames) {
    if ((set & ~taken & option) != 0) Refuse(fmt::format("this call does not take {}", name));
  }
}

std::optional<Duration> CallOptions::timeout() const {
  if (given_.timeout_ms == 0) return std::nullopt;
  return Span(given_.timeout_ms, "timeout_ms");
}

std::optional<Version> CallOptions::version() const {
  if (!given_.if_version) return std::nullopt;
  return Version(given_.if_version->number, given_.if_version->epoch);
}

std::stop_token CallOptions::cancel() const {
  return given_.cancel ? given_.cancel->source.get_token() : std::stop_token();
}

PutOptions CallOptions::ForPut() const {
  return {.if_absent = has(METASTORE_IF_ABSENT),
          .if_version = version(),
          .ephemeral = has(METASTORE_EPHEMERAL),
          .sequential = has(METASTORE_SEQUENTIAL),
          .timeout = timeout()};
}

void CallOptions::CheckGuard(const metastore_store& store) const {
  if (given_.lock && given_.candidate) Refuse("a write takes a lock or a candidate, not both");
  if ((given_.lock && given_.lock->origin.core != store.origin.core) ||
      (given_.candidate && given_.candidate->origin.core != store.origin.core)) {
    Refuse("a write can be guarded only by a lock or candidate of its own store handle");
  }
}

ReadOptions ForRead(const metastore_call_options_t* given) {
  const CallOptions options(given, METASTORE_FRESH | kTakesTimeout);
  return {options.has(METASTORE_FRESH), options.timeout()};
}

}  // namespace metastore::capi
