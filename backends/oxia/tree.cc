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

absl::Status SequenceFull(std::string_view parent) {
  return MakeError(Error::kUnsupported,
                   fmt::format("the sequence of {} is used up: its numbers end at {}; use another "
                               "path, or delete this one once it has no children",
                               Quote(parent), FormatCount(kEndOfSequence - 1)));
}

absl::Status EphemeralParent(std::string_view path) {
  return MakeError(Error::kInvalidArgument,
                   Quote(path) + " is ephemeral, so it can have no children");
}

Mutation EmptyRecord(std::string path, FencePtr fence) {
  Mutation create;
  create.fence = std::move(fence);
  create.key = std::move(path);
  create.expected_version = kAbsent;
  create.label = kImpliedLabel;
  return create;
}

bool Marks(const std::optional<Item>& marker, const Item& parent) {
  return marker && marker->value == std::to_string(parent.meta.created_ms);
}

std::vector<std::string> WithMarker(const std::string& parent) {
  return {parent, MarkerKey(parent)};
}

// An ephemeral parent refuses a write for good, so a deposed leader's word is not enough for that.
Future<std::vector<Found>> ReadParents(Locator* locator, std::vector<std::string> keys,
                                       GetOptions options) {
  auto found = co_await locator->Find(keys, options);
  const auto ephemeral = [](const Found& item) {
    return item.ok() && *item && (*item)->meta.ephemeral;
  };
  if (std::ranges::none_of(*found, ephemeral)) co_return std::move(found);
  options.fresh = true;
  co_return co_await locator->Find(keys, options);
}

}  // namespace

absl::Status Repeatable(const absl::Status& status) {
  if (ErrorOf(status) != Error::kOutcomeUnknown) return status;
  return MakeError(Error::kUnavailable, "a shard's leader did not answer");
}

std::string MarkerKey(std::string_view parent) {
  return fmt::format("{}sequence-v1{}", kScratchPrefix, parent);
}

Mutation MarkerOf(std::string_view parent, const Meta& meta) {
  Mutation marker;
  marker.key = MarkerKey(parent);
  marker.value = std::to_string(meta.created_ms);
  return marker;
}

std::int64_t NextSequenceOf(const Item& parent, const std::optional<Item>& marker) {
  const Meta& meta = parent.meta;
  // Pulsar creates a parent before it draws from it, except for the root.
  const bool drawn = meta.modifications != 0 || parent.key == "/";
  const bool pulsars = drawn && parent.value.empty() && !meta.label.starts_with(kOurLabel);
  if (meta.ephemeral || !(pulsars || Marks(marker, parent))) return 0;
  const bool used_up = meta.modifications < 0 || meta.modifications >= kEndOfSequence;
  return used_up ? kEndOfSequence : meta.modifications + 1;
}

Future<Problems> Tree::Ensure(Paths paths, FencePtr fence) {
  // A restore may write a key that is no path. What comes before its last slash need not be one.
  std::erase_if(paths, [](const auto& path) { return path == "/" || !ValidatePath(path).ok(); });
  Problems problems;
  if (paths.empty()) co_return std::move(problems);
  const std::vector<std::string> wanted(paths.begin(), paths.end());
  const auto found = co_await ReadParents(&locator_, wanted, {.values = false});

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
  if (!missing.empty()) (co_await Create(std::move(missing), fence, &problems)).IgnoreError();
  co_return std::move(problems);
}

// From the top down, so that a crash leaves no record without its parent.
Future<void> Tree::Create(std::vector<std::string> paths, FencePtr fence, Problems* problems) {
  Paths parents;
  for (const std::string& path : paths) parents.emplace(ParentOf(path));
  const auto above = co_await Ensure(std::move(parents), fence);
  std::vector<Mutation> creates;
  for (std::string& path : paths) {
    if (const auto problem = above->find(ParentOf(path)); problem != above->end()) {
      (*problems)[path] = problem->second;
    } else {
      creates.push_back(EmptyRecord(std::move(path), fence));
    }
  }
  const auto results = co_await keys_.Write(creates);

  // A rival's record may be ephemeral, and the parent of ours may have been deleted meanwhile.
  Paths doubtful;
  std::vector<std::string> created;
  for (std::size_t i = 0; i < creates.size(); ++i) {
    const std::string& path = creates[i].key;
    const Error error = ErrorOf((*results)[i]);
    if (error == Error::kNone) {
      Remember(path);
      created.push_back(path);
      doubtful.emplace(ParentOf(path));
    } else if (error == Error::kBadVersion) {
      doubtful.insert(path);
    } else {
      (*problems)[path] = Repeatable((*results)[i].status());
    }
  }
  Future<void> yielding = YieldToPlaced(std::move(created));
  const auto later = co_await Ensure(std::move(doubtful), fence);
  (co_await yielding).IgnoreError();
  for (const Mutation& create : creates) {
    auto problem = later->find(create.key);
    if (problem == later->end()) problem = later->find(ParentOf(create.key));
    if (problem != later->end()) (*problems)[create.key] = problem->second;
  }
  co_return absl::OkStatus();
}

// A record may have been placed while we made an empty parent for it, which would hide it. Its
// writer looks for such a parent afterwards too, so at least one of us sees the other.
Future<void> Tree::YieldToPlaced(std::vector<std::string> paths) {
  if (keys_.router().shards().size() == 1) co_return absl::OkStatus();
  const auto found = co_await locator_.FindAll(std::move(paths), {.values = false});
  std::vector<Mutation> deletes;
  for (const Copies& copies : *found) {
    if (copies.ok() && copies->size() > 1 && copies->front().meta.label == kImpliedLabel) {
      deletes.push_back(Mutation::Delete(copies->front()));
    }
  }
  const auto deleted = co_await keys_.Write(std::move(deletes));
  co_return deleted.status();
}

void Tree::Remember(const std::string& path) {
  if (known_.size() >= kMaxRemembered) known_.clear();
  known_.insert(path);
}

Future<std::vector<std::int64_t>> Tree::Draw(std::string parent, std::size_t count,
                                             FencePtr fence) {
  std::vector<std::int64_t> numbers;
  // A server older than 0.15.3 counts up by one, whatever we ask for.
  while (numbers.size() < count) {
    const auto wanted = static_cast<std::int64_t>(count - numbers.size());
    const auto span = co_await Raise(parent, wanted, 0, fence);
    METASTORE_CO_CHECK(span);
    for (std::int64_t last = span->before; last < span->after;) numbers.push_back(++last);
  }
  co_return std::move(numbers);
}

Future<std::int64_t> Tree::NextSequence(std::string parent) {
  auto found = co_await locator_.Find(WithMarker(parent), {.fresh = true});
  for (const Found& each : *found) METASTORE_CO_CHECK(each);
  std::optional<Item>& item = *found->front();
  if (!item) co_return 0;
  item->key = parent;
  co_return NextSequenceOf(*item, *found->back());
}

Future<void> Tree::AdvanceSequence(std::string parent, std::int64_t next) {
  if (next > kEndOfSequence) co_return SequenceFull(parent);
  const auto span = co_await Raise(parent, 0, next - 1, nullptr);
  METASTORE_CO_CHECK(span);
  if (span->after >= next - 1) co_return absl::OkStatus();
  co_return MakeError(Error::kUnsupported, fmt::format("cannot advance the sequence of {}: that "
                                                       "needs Oxia 0.15.3 or later",
                                                       Quote(parent)));
}

// Writes the parent's value back with a higher count, unless someone has changed it since.
Future<Tree::Span> Tree::Raise(std::string parent, std::int64_t by, std::int64_t at_least,
                               FencePtr fence) {
  Router& router = keys_.router();
  Backoff backoff(kConflictRetry);
  for (int attempt = 0; attempt < kMaxDrawAttempts; ++attempt) {
    auto item = co_await MarkedParent(parent, fence);
    METASTORE_CO_CHECK(item);
    const std::int64_t count = item->meta.modifications;
    // A count below zero has wrapped around.
    if (count < 0 || count >= kEndOfSequence - by) co_return SequenceFull(parent);
    Span span = {count, std::max(count + by, at_least)};
    if (span.after == span.before) co_return span;

    item->key = parent;
    // A copy keeps the version that its readers hold. No one draws from it while it is made.
    const bool imported = by == 0 && item->meta.label.starts_with(kImportedLabel);
    auto put = co_await Rewrite(*std::move(item), imported);
    METASTORE_CO_CHECK(put);
    put->modifications = span.after;
    put->fence = fence;
    locator_.Forget(parent);
    const auto written = co_await keys_.WriteOne(*std::move(put));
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

// A put that leaves the record's value, shard and index entries as they are.
Future<Mutation> Tree::Rewrite(Item parent, bool keep_version) {
  std::vector<const Item*> one(1, &parent);
  const auto placements = co_await locator_.PlacementsOf(std::move(one));
  METASTORE_CO_CHECK(placements);
  Mutation put;
  put.key = std::move(parent.key);
  put.value = std::move(parent.value);
  put.expected_version = parent.meta.version;
  if (keep_version) put.version = parent.meta.version;
  put.placement = placements->front();
  put.route = RouteOf(put.placement.get());
  put.label = LabelOf(keep_version ? kImportedLabel : kOurLabel, put.placement.get());
  co_return std::move(put);
}

// Reads a parent, having created and marked it if need be. The marker precedes the first number,
// so that whoever hears of the draw finds the sequence.
Future<Item> Tree::MarkedParent(std::string parent, FencePtr fence) {
  for (int attempt = 0; attempt < kMaxDrawAttempts; ++attempt) {
    auto found = co_await ReadParents(&locator_, WithMarker(parent), GetOptions());
    for (const Found& each : *found) METASTORE_CO_CHECK(each);
    std::optional<Item>& item = *found->front();
    if (item && item->meta.ephemeral) co_return EphemeralParent(parent);
    if (item && Marks(*found->back(), *item)) co_return *std::move(item);

    if (item) {
      Mutation marker = MarkerOf(parent, item->meta);
      marker.fence = fence;
      const auto marked = co_await keys_.WriteOne(std::move(marker));
      if (!marked.ok()) co_return Repeatable(marked.status());
      co_return *std::move(item);
    }
    Problems problems;
    std::vector<std::string> missing(1, parent);
    (co_await Create(std::move(missing), fence, &problems)).IgnoreError();
    if (!problems.empty()) co_return problems.begin()->second;
  }
  co_return MakeError(Error::kUnavailable, "other clients keep deleting " + Quote(parent));
}

}  // namespace metastore::internal::oxia
