#include <fmt/core.h>
#include <metastore/counter.h>

#include <algorithm>
#include <deque>
#include <limits>

#include "core/text.h"
#include "recipes/document.h"

namespace metastore {
namespace {

using internal::Json;

constexpr std::int64_t kMaxBlock = 1'000'000'000;
constexpr std::int64_t kLastId = std::numeric_limits<std::int64_t>::max() - 1;

struct Reserved {
  std::uint64_t generation = 0;
  std::int64_t reserved = 0;  // the highest id that belongs to some client
};

absl::StatusOr<Reserved> ParseReserved(const Json& json) {
  const absl::StatusOr<std::uint64_t> generation = internal::CountIn(json, "generation");
  if (!generation.ok()) return generation.status();
  const absl::StatusOr<std::uint64_t> reserved = internal::CountIn(json, "reserved");
  if (!reserved.ok()) return reserved.status();
  return Reserved{.generation = *generation, .reserved = static_cast<std::int64_t>(*reserved)};
}

}  // namespace

// Belongs to the loop.
struct Counter::Owner : std::enable_shared_from_this<Owner> {
  Owner(Store open, std::string_view where, CounterOptions options)
      : store(std::move(open)),
        core(*internal::StoreAccess::CoreOf(store)),
        rewriter(std::make_shared<internal::Rewriter>(core.shared_from_this())),
        path(where),
        block_size(options.block_size) {}

  Future<void> Check() {
    breaks = core.continuity().breaks();
    return Edit([](const Reserved&) { return std::nullopt; });
  }

  Future<std::int64_t> Next() {
    Future<std::int64_t> id = waiting.Add();
    if (!serving) Serve();
    return id;
  }

  internal::Background Serve() {
    const auto self = shared_from_this();
    serving = true;
    while (!waiting.empty()) {
      absl::Status status = CheckSameStore();
      if (status.ok() && given < reserved) {
        waiting.CompleteFirst(++given);
        continue;
      }
      if (status.ok()) status = co_await Reserve();
      if (status.ok()) continue;
      waiting.Complete(status);
    }
    serving = false;
  }

  // Other clients may have had blocks that the store has forgotten, above all that this one saw.
  // Only an operator can know, so a handle never carries on by itself.
  absl::Status CheckSameStore() const {
    const internal::Continuity& continuity = core.continuity();
    const bool repaired = continuity.breaks() == 0 || core.continuity().CheckTokensRise().ok();
    if (continuity.breaks() == breaks && repaired) return absl::OkStatus();
    return MakeError(Error::kCorrupt,
                     fmt::format("{}: {}, so ids could repeat; set its \"reserved\" above every id "
                                 "in use, run `metastore tokens raise`, and open the counter again",
                                 path, continuity.cause()));
  }

  Future<void> Reserve() {
    std::int64_t from = 0;
    std::int64_t to = 0;
    Future<void> editing = Edit([&](const Reserved& stored) -> absl::StatusOr<std::optional<Json>> {
      if (stored.reserved == kLastId) return MakeError(Error::kOverloaded, "its ids are used up");
      // One write serves all who wait now, and is later than each of their calls.
      const std::int64_t wanted = std::max<std::int64_t>(block_size, std::ssize(waiting));
      from = stored.reserved;
      to = from + std::min(wanted, kLastId - from);
      return internal::NextDocument(stored.generation).Set("reserved", to);
    });
    const absl::Status edited = co_await std::move(editing);
    METASTORE_CO_CHECK(edited);
    given = from;
    reserved = highest_seen = to;
    co_return absl::OkStatus();
  }

  Future<void> Edit(std::function<absl::StatusOr<std::optional<Json>>(const Reserved&)> edit) {
    const auto self = shared_from_this();
    auto checked = [&](const internal::Erased& decoded) -> absl::StatusOr<std::optional<Json>> {
      const auto stored = internal::StateOf<Reserved>(decoded);
      if (stored.reserved < highest_seen) {
        return MakeError(Error::kCorrupt,
                         fmt::format("the counter went back from {} to {}, so ids could repeat; "
                                     "set its \"reserved\" above every id in use",
                                     highest_seen, stored.reserved));
      }
      highest_seen = stored.reserved;
      return edit(stored);
    };
    // A block whose write is in doubt is never used, so reserving another only leaves a gap.
    Future<std::optional<Record>> writing = rewriter->Rewrite(
        path,
        internal::EditDocument(path, internal::DecodeDocument<Reserved, ParseReserved>, checked),
        internal::InDoubt::kRepeat);
    const Result<std::optional<Record>> written = co_await std::move(writing);
    co_return written.status();
  }

  const Store store;
  internal::StoreCore& core;
  const std::shared_ptr<internal::Rewriter> rewriter;
  const std::string path;
  const std::int64_t block_size;

  // The ids above `given`, up to `reserved`, are this handle's.
  std::int64_t given = 0;
  std::int64_t reserved = 0;
  std::int64_t highest_seen = 0;
  // Continuity::breaks, as the handle was opened.
  std::uint64_t breaks = 0;
  internal::WaitList<std::int64_t> waiting;
  bool serving = false;
};

Future<Counter> Counter::Open(const Store& store, std::string_view path, CounterOptions options) {
  auto owner = std::make_shared<Owner>(store, path, options);
  absl::Status valid = internal::CheckUserPath(path);
  if (options.block_size < 1 || options.block_size > kMaxBlock) {
    valid.Update(MakeError(Error::kInvalidArgument,
                           fmt::format("{}: the block size is {}; choose one from 1 to {}", path,
                                       options.block_size, internal::FormatCount(kMaxBlock))));
  }
  if (!valid.ok()) return owner->core.Refuse<Counter>(std::move(valid));
  return owner->core.Run([owner] { return internal::After(owner->Check(), Counter(owner)); });
}

Future<std::int64_t> Counter::Next() const {
  return owner_->core.Run([owner = owner_] { return owner->Next(); });
}

}  // namespace metastore
