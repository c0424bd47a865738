// Journal: users' calls, and the reads and trims behind them.
#include <fmt/core.h>
#include <metastore/journal.h>

#include <algorithm>
#include <limits>

#include "core/text.h"
#include "recipes/common.h"
#include "recipes/journal_writer.h"
#include "recipes/waiting.h"

namespace metastore {

// Its calls belong to the loop, apart from Append.
struct Journal::Owner : std::enable_shared_from_this<Owner> {
  using Records = std::vector<JournalRecord>;

  // Where a read ended: the entry `number`, which may not exist yet, starts at `position`.
  struct Cursor {
    std::uint64_t position = 0;
    std::uint64_t number = 1;
    // How many entries to read at once. It grows while the reader is behind.
    std::uint64_t window = kLeastWindow;
  };
  static constexpr std::uint64_t kLeastWindow = 2;
  static constexpr std::uint64_t kMostWindow = 32;

  Owner(const std::shared_ptr<internal::StoreCore>& open, std::string_view path)
      : core(*open),
        records(std::make_shared<internal::JournalRecords>(open, std::string(path))),
        writer(std::make_shared<internal::JournalWriter>(records)),
        readers(std::make_shared<internal::PathWaiters>(open, records->path())) {}

  // Pending calls run on, and the watch ends with the last of them.
  void Stop() {}

  Future<void> Check() {
    const auto self = shared_from_this();
    const auto start = co_await records->ReadStart(core.DeadlineFor());
    co_return start.status();
  }

  // Any thread. `lock` is nullopt for a plain append.
  Future<std::uint64_t> Append(std::string value,
                               std::optional<std::shared_ptr<internal::LockBase>> lock) {
    const auto refuse = [this](Error kind, std::string_view why) {
      return core.Refuse<std::uint64_t>(MakeError(
          kind, fmt::format("cannot append to {}: {}", internal::Quote(records->path()), why)));
    };
    const std::size_t bytes = value.size();
    if (bytes > kMaxJournalValueBytes) {
      return refuse(
          Error::kInvalidArgument,
          fmt::format("the value has {} bytes, and the most is {}", internal::FormatCount(bytes),
                      internal::FormatCount(kMaxJournalValueBytes)));
    }
    internal::AppendGuard guard;
    if (lock) {
      guard = {*lock, *lock ? (*lock)->ValidToken().value_or(0) : 0};
      if (guard.lock && &guard.lock->core() != &core) {
        return refuse(Error::kInvalidArgument, "the lock belongs to another Store");
      }
      if (guard.token == 0) return refuse(Error::kFenced, "the lock is not held");
    }
    auto append = [writer = writer, value = std::move(value), guard = std::move(guard)]() mutable {
      return writer->Append(std::move(value), std::move(guard));
    };
    return core.Run(std::move(append), bytes);
  }

  Future<Records> Read(std::uint64_t from, WaitOptions options, std::stop_token cancel) {
    const auto found = std::make_shared<Records>();
    const auto at = std::make_shared<Cursor>(cursor);
    internal::Look look = [self = shared_from_this(), from, at, found] {
      return self->ReadOnce(from, *at, *found);
    };
    Future<bool> reading = readers->Until(std::move(look), options, std::move(cancel));
    const Result<bool> any = co_await reading;
    METASTORE_CO_CHECK(any);
    if (!*any) co_return Records();
    co_return std::move(*found);
  }

  // Gives whether there were records at `from`.
  Future<bool> ReadOnce(std::uint64_t from, Cursor& at, Records& found) {
    const Time deadline = core.DeadlineFor();
    if (at.position != from) {
      const auto entry = co_await Find(from, deadline);
      METASTORE_CO_CHECK(entry);
      at = {.position = entry->end(), .number = entry->number + 1};
      AddRecords(*entry, from, found);
    }
    // An entry that was absent when a later one had already been seen can only have been deleted.
    for (bool seen_later = false; found.empty();) {
      auto entries = co_await records->ReadEntries(at.number, at.window, 1, deadline);
      METASTORE_CO_CHECK(entries);
      // If `from` is not trimmed, nor is the entry that starts with it, and so all are genuine.
      const auto start = co_await records->ReadStart(deadline);
      METASTORE_CO_CHECK(start);
      if (from < start->first) co_return Trimmed(from, *start);
      for (const std::optional<internal::JournalEntry>& entry : *entries) {
        if (!entry || entry->first != at.position) break;
        AddRecords(*entry, from, found);
        at.position = entry->end();
        ++at.number;
      }
      at.window = entries->back() ? std::min(at.window * 2, kMostWindow) : kLeastWindow;
      if (!found.empty()) break;
      if (seen_later) co_return records->Missing(at.number);
      seen_later = std::ranges::any_of(*entries, [](const auto& one) { return one.has_value(); });
      if (!seen_later) break;
    }
    cursor = at;
    co_return !found.empty();
  }

  static void AddRecords(const internal::JournalEntry& entry, std::uint64_t from, Records& found) {
    for (std::uint64_t position = std::max(from, entry.first); position < entry.end(); ++position) {
      found.push_back({position, entry.values[position - entry.first]});
    }
  }

  // The entry that holds `position`, or the last entry if that position is the end.
  Future<internal::JournalEntry> Find(std::uint64_t position, Time deadline) {
    auto located = co_await records->Locate(position, deadline);
    METASTORE_CO_CHECK(located);
    if (position < located->start.first) co_return Trimmed(position, located->start);
    if (position <= located->entry.end()) co_return std::move(located->entry);
    co_return MakeError(
        Error::kInvalidArgument,
        fmt::format("position {} is past the end of the journal {}, which is {}", position,
                    internal::Quote(records->path()), located->entry.end()));
  }

  absl::Status Trimmed(std::uint64_t position, const internal::JournalStart& start) const {
    return MakeError(Error::kNotFound,
                     fmt::format("position {} of the journal {} was trimmed; it now starts at {}",
                                 position, internal::Quote(records->path()), start.first));
  }

  Future<JournalBounds> Bounds() {
    const auto self = shared_from_this();
    constexpr std::uint64_t kPastAll = std::numeric_limits<std::uint64_t>::max();
    const auto located = co_await records->Locate(kPastAll, core.DeadlineFor());
    METASTORE_CO_CHECK(located);
    co_return JournalBounds{.first = located->start.first, .end = located->entry.end()};
  }

  Future<void> Trim(std::uint64_t before) {
    const auto self = shared_from_this();
    const auto entry = co_await Find(before, core.DeadlineFor());
    if (!entry.ok() && ErrorOf(entry) != Error::kNotFound) co_return entry.status();
    if (entry.ok() && before > 0) {
      const absl::Status raised = co_await records->RaiseStart(before, entry->number);
      METASTORE_CO_CHECK(raised);
    }
    const absl::Status deleted = co_await records->DeleteTrimmed();
    if (deleted.ok()) co_return deleted;
    co_return internal::Unsettled(
        fmt::format("{} was trimmed, but some of its entries are left; trim it again",
                    internal::Quote(records->path())),
        deleted);
  }

  internal::StoreCore& core;
  const std::shared_ptr<internal::JournalRecords> records;
  const std::shared_ptr<internal::JournalWriter> writer;
  const std::shared_ptr<internal::PathWaiters> readers;
  // That of the latest read, which spares the next one a search.
  Cursor cursor;
};

Future<Journal> Journal::Open(const Store& store, std::string_view path) {
  const auto& core = internal::StoreAccess::CoreOf(store);
  absl::Status valid = internal::CheckUserPath(path);
  if (!valid.ok()) return core->Refuse<Journal>(std::move(valid));
  const auto owner = internal::RunningWhileHeld(store, std::make_shared<Owner>(core, path));
  valid = ValidatePath(owner->records->EntryPath(1));
  if (!valid.ok()) return core->Refuse<Journal>(std::move(valid));
  return core->Run([owner] { return internal::After(owner->Check(), Journal(owner)); });
}

Future<std::uint64_t> Journal::Append(std::string value) const {
  return owner_->Append(std::move(value), std::nullopt);
}

Future<std::uint64_t> Journal::Append(std::string value, const LockHandle& lock) const {
  return owner_->Append(std::move(value), internal::LockAccess::ImplOf(lock));
}

Future<std::uint64_t> Journal::Append(std::string value, const Candidate& leader) const {
  return owner_->Append(std::move(value), internal::LockAccess::ImplOf(leader));
}

Future<std::vector<JournalRecord>> Journal::Read(std::uint64_t from, WaitOptions options,
                                                 std::stop_token cancel) const {
  return owner_->core.Run([owner = owner_, from, options, cancel = std::move(cancel)] {
    return owner->Read(from, options, cancel);
  });
}

Future<JournalBounds> Journal::Bounds() const {
  return owner_->core.Run([owner = owner_] { return owner->Bounds(); });
}

Future<void> Journal::Trim(std::uint64_t before) const {
  return owner_->core.Run([owner = owner_, before] { return owner->Trim(before); });
}

}  // namespace metastore
