#include "backends/oxia/tree.h"

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <utility>

#include "core/path.h"
#include "core/text.h"

namespace metastore::internal::oxia {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kMaxRemembered = 100'000;
// After this many lost races for one counter, the store's own backoff and deadline take over.
constexpr int kMaxDrawAttempts = 30;

absl::Status Repeatable(const absl::Status& status) {
  if (ErrorOf(status) != Error::kOutcomeUnknown) return status;
  return MakeError(Error::kUnavailable, "a shard's leader did not answer");
}

absl::Status EphemeralParent(std::string_view path) {
  return MakeError(Error::kInvalidArgument,
                   Quote(path) + " is ephemeral, so it can have no children");
}

Mutation EmptyRecord(std::string path) {
  Mutation create;
  create.key = std::move(path);
  create.expected_version = kAbsent;
  create.label = PersistentLabel("");
  return create;
}

bool Marks(const std::optional<Item>& marker, const Item& parent) {
  return marker && marker->value == std::to_string(parent.meta.created_ms);
}

std::vector<std::string> WithMarker(const std::string& parent) {
  return {parent, MarkerKey(parent)};
}

// An ephemeral parent refuses a write for good, so a deposed leader's word is not enough for that.
Future<std::vector<Found>> ReadParents(Keyspace* keyspace, std::vector<std::string> keys,
                                       GetOptions options) {
  auto found = co_await keyspace->Read(keys, options);
  const auto ephemeral = [](const Found& item) {
    return item.ok() && *item && (*item)->meta.ephemeral;
  };
  if (std::ranges::none_of(*found, ephemeral)) co_return std::move(found);
  options.fresh = true;
  co_return co_await keyspace->Read(keys, options);
}

}  // namespace

std::string_view PersistentLabel(std::string_view value) {
  return value.empty() ? "metastore" : "";
}

std::string MarkerKey(std::string_view parent) {
  return fmt::format(".metastore-sequence-v1{}", parent);
}

std::int64_t NextSequenceOf(const Item& parent, const std::optional<Item>& marker) {
  const Meta& meta = parent.meta;
  // Pulsar creates a parent before it draws from it, except for the root.
  const bool drawn = meta.modifications > 0 || parent.key == "/";
  const bool pulsars =
      drawn && parent.value.empty() && !meta.label.starts_with(PersistentLabel(""));
  return !meta.ephemeral && (pulsars || Marks(marker, parent)) ? meta.modifications + 1 : 0;
}

Future<Problems> Tree::Ensure(Paths paths) {
  paths.erase("/");
  Problems problems;
  if (paths.empty()) co_return std::move(problems);
  const std::vector<std::string> wanted(paths.begin(), paths.end());
  const auto found = co_await ReadParents(&keys_, wanted, {.values = false});

  std::vector<std::string> missing;
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    const Found& item = (*found)[i];
    if (!item.ok()) {
      problems[wanted[i]] = item.status();
    } else if (!*item) {
      missing.push_back(wanted[i]);
    } else if ((*item)->meta.ephemeral) {
      Forget(wanted[i]);
      problems[wanted[i]] = EphemeralParent(wanted[i]);
    } else {
      Remember(wanted[i]);
    }
  }
  if (!missing.empty()) (co_await Create(std::move(missing), &problems)).IgnoreError();
  co_return std::move(problems);
}

// From the top down, so that a crash leaves no record without its parent.
Future<void> Tree::Create(std::vector<std::string> paths, Problems* problems) {
  Paths parents;
  for (const std::string& path : paths) parents.emplace(ParentOf(path));
  const auto above = co_await Ensure(std::move(parents));
  std::vector<Mutation> creates;
  for (std::string& path : paths) {
    if (const auto problem = above->find(ParentOf(path)); problem != above->end()) {
      (*problems)[path] = problem->second;
    } else {
      creates.push_back(EmptyRecord(std::move(path)));
    }
  }
  const auto results = co_await keys_.Write(creates);

  // A rival's record may be ephemeral, and the parent of ours may have been deleted meanwhile.
  Paths doubtful;
  for (std::size_t i = 0; i < creates.size(); ++i) {
    const std::string& path = creates[i].key;
    const Error error = ErrorOf((*results)[i]);
    if (error == Error::kNone) {
      Remember(path);
      doubtful.emplace(ParentOf(path));
    } else if (error == Error::kBadVersion) {
      doubtful.insert(path);
    } else {
      (*problems)[path] = Repeatable((*results)[i].status());
    }
  }
  const auto later = co_await Ensure(std::move(doubtful));
  for (const Mutation& create : creates) {
    auto problem = later->find(create.key);
    if (problem == later->end()) problem = later->find(ParentOf(create.key));
    if (problem != later->end()) (*problems)[create.key] = problem->second;
  }
  co_return absl::OkStatus();
}

void Tree::Remember(const std::string& path) {
  if (known_.size() >= kMaxRemembered) known_.clear();
  known_.insert(path);
}

Future<std::vector<std::int64_t>> Tree::Draw(std::string parent, std::size_t count) {
  std::vector<std::int64_t> numbers;
  // A server older than 0.15.3 counts up by one, whatever we ask for.
  while (numbers.size() < count) {
    const auto wanted = static_cast<std::int64_t>(count - numbers.size());
    const auto span = co_await Raise(parent, wanted, 0);
    METASTORE_CO_CHECK(span);
    for (std::int64_t last = span->before; last < span->after;) numbers.push_back(++last);
  }
  co_return std::move(numbers);
}

Future<std::int64_t> Tree::NextSequence(std::string parent) {
  auto found = co_await keys_.Read(WithMarker(parent), {.fresh = true});
  for (const Found& each : *found) METASTORE_CO_CHECK(each);
  std::optional<Item>& item = *found->front();
  if (!item) co_return 0;
  item->key = parent;
  co_return NextSequenceOf(*item, *found->back());
}

Future<void> Tree::AdvanceSequence(std::string parent, std::int64_t next) {
  const auto span = co_await Raise(parent, 0, next - 1);
  METASTORE_CO_CHECK(span);
  if (span->after >= next - 1) co_return absl::OkStatus();
  co_return MakeError(Error::kUnsupported, fmt::format("cannot advance the sequence of {}: that "
                                                       "needs Oxia 0.15.3 or later",
                                                       Quote(parent)));
}

// Writes the parent's value back with a higher count, unless someone has changed it since.
Future<Tree::Span> Tree::Raise(std::string parent, std::int64_t by, std::int64_t at_least) {
  Router& router = keys_.router();
  Backoff backoff(1ms, 50ms);
  for (int attempt = 0; attempt < kMaxDrawAttempts; ++attempt) {
    auto item = co_await MarkedParent(parent);
    METASTORE_CO_CHECK(item);
    const Meta& meta = item->meta;
    Span span = {meta.modifications, std::max(meta.modifications + by, at_least)};
    if (span.after == span.before) co_return span;

    Mutation put;
    put.key = parent;
    put.label = PersistentLabel(item->value);
    put.value = std::move(item->value);
    put.expected_version = meta.version;
    put.modifications = span.after;
    // A copy keeps the version that its readers hold. No one draws from it while it is made.
    if (by == 0 && meta.label == kImportedLabel) {
      put.version = meta.version;
      put.label = kImportedLabel;
    }
    const auto written = co_await keys_.WriteOne(std::move(put));
    if (written.ok()) {
      span.after = written->modifications;
      co_return span;
    }
    if (ErrorOf(written) != Error::kBadVersion) co_return Repeatable(written.status());
    if (attempt > 0) (co_await router.Pause(backoff.Next(router.loop()))).IgnoreError();
  }
  co_return MakeError(Error::kUnavailable,
                      fmt::format("other clients keep changing the sequence of {}", Quote(parent)));
}

// Reads a parent, having created and marked it if need be. The marker precedes the first number,
// so that whoever hears of the draw finds the sequence.
Future<Item> Tree::MarkedParent(std::string parent) {
  while (true) {
    auto found = co_await ReadParents(&keys_, WithMarker(parent), GetOptions());
    for (const Found& each : *found) METASTORE_CO_CHECK(each);
    std::optional<Item>& item = *found->front();
    if (item && item->meta.ephemeral) co_return EphemeralParent(parent);
    if (item && Marks(*found->back(), *item)) co_return *std::move(item);

    if (item) {
      Mutation marker;
      marker.key = MarkerKey(parent);
      marker.value = std::to_string(item->meta.created_ms);
      const auto marked = co_await keys_.WriteOne(std::move(marker));
      if (!marked.ok()) co_return Repeatable(marked.status());
      co_return *std::move(item);
    }
    Problems problems;
    std::vector<std::string> missing(1, parent);
    (co_await Create(std::move(missing), &problems)).IgnoreError();
    if (!problems.empty()) co_return problems.begin()->second;
  }
}

}  // namespace metastore::internal::oxia
