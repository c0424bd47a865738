#include "locks/fence_note.h"

#include <fmt/core.h>
#include <xxhash.h>

#include <algorithm>

#include "core/json.h"
#include "core/path.h"
#include "core/text.h"

namespace metastore::internal {
namespace {

constexpr std::int64_t kNoteFormat = 1;

// Locks whose hashes collide share a note. That does no harm, as each entry names its record.
std::string NotePath(std::string_view lock) {
  return fmt::format("{}/holders-{:016x}", kPrivateRoot, XXH3_64bits(lock.data(), lock.size()));
}

// Whether a write of the note lost a race or its reply. Reading again settles either.
bool IsUnsettled(const absl::Status& status) {
  const Error kind = ErrorOf(status);
  return kind == Error::kBadVersion || kind == Error::kNotFound || kind == Error::kOutcomeUnknown;
}

}  // namespace

FenceNote::FenceNote(StoreCore& core, StoreFence& fences, std::string_view lock, std::string record,
                     Time deadline)
    : core_(core),
      fences_(fences),
      path_(NotePath(lock)),
      record_(std::move(record)),
      deadline_(deadline),
      session_(core.dispatcher().route().session) {}

Future<void> FenceNote::Enter(Token token, FenceName fence) {
  const auto is_entered = [&](const Holder& holder) {
    return holder.record == record_ && holder.token == token && holder.fence == *fence;
  };
  absl::Status status;
  do {
    status = co_await Read();
    if (!status.ok() || std::ranges::any_of(holders_, is_entered)) break;
    status = co_await Remove(token, /*close=*/true);
    METASTORE_CO_CHECK(status);
    holders_.push_back({record_, token, *fence});
    status = co_await Save();
  } while (IsUnsettled(status));
  co_return status;
}

Future<void> FenceNote::ShutOutEarlierHolders() {
  absl::Status status = co_await Read();
  METASTORE_CO_CHECK(status);
  std::vector<Holder> sharers;
  for (const Holder& holder : holders_) {
    if (holder.record != record_) {
      const auto record = co_await core_.Get(holder.record, Fresh());
      METASTORE_CO_CHECK(record);
      if (*record) {
        sharers.push_back(holder);
        continue;
      }
    }
    status = co_await fences_.Close(session_, holder.fence, deadline_);
    METASTORE_CO_CHECK(status);
  }
  if (sharers.size() == holders_.size()) co_return absl::OkStatus();
  // If this fails, the next holder closes the same fences again.
  holders_ = std::move(sharers);
  (void)co_await Save();
  co_return absl::OkStatus();
}

Future<void> FenceNote::Leave(Token token, bool unanswered) {
  absl::Status status;
  do {
    status = co_await Read();
    METASTORE_CO_CHECK(status);
    const std::size_t before = holders_.size();
    status = co_await Remove(token, /*close=*/unanswered);
    if (status.ok() && holders_.size() != before) status = co_await Save();
  } while (IsUnsettled(status));
  co_return status;
}

ReadOptions FenceNote::Fresh() const {
  return {.fresh = true, .timeout = deadline_ - core_.loop()->Now()};
}

absl::Status FenceNote::CheckSameSession() const {
  if (session_ && session_ == core_.dispatcher().route().session) return absl::OkStatus();
  return MakeError(Error::kSessionLost, "the session ended");
}

Future<void> FenceNote::Read() {
  const auto read = co_await core_.Get(path_, Fresh());
  METASTORE_CO_CHECK(read);
  holders_.clear();
  version_.reset();
  if (!*read) co_return CheckSameSession();
  version_ = (*read)->stat.version;
  const Json note = Json::Parse((*read)->value).value_or(Json());
  if (note["format"].AsInteger() != kNoteFormat) {
    co_return MakeError(Error::kCorrupt,
                        fmt::format("cannot read {}, which lists those who write under {}: it is "
                                    "damaged, or of a later release",
                                    Quote(path_), Quote(record_)));
  }
  for (const Json& holder : note["holders"].elements()) {
    holders_.push_back({holder["record"].AsString().value_or(record_),
                        holder["token"].AsInteger().value_or(0),
                        holder["fence"].AsString().value_or("")});
  }
  co_return CheckSameSession();
}

// Takes the caller's entry for `token` out of `holders_`, if there is one.
Future<void> FenceNote::Remove(Token token, bool close) {
  const auto own = std::ranges::find_if(holders_, [&](const Holder& holder) {
    return holder.record == record_ && holder.token == token;
  });
  if (own == holders_.end()) return Succeeded();
  std::string fence = std::move(own->fence);
  holders_.erase(own);
  return close ? fences_.Close(session_, std::move(fence), deadline_) : Succeeded();
}

// Writes `holders_`, provided that the note is still as it was read.
Future<void> FenceNote::Save() {
  Json holders = Json::Array();
  for (const Holder& holder : holders_) {
    Json entry = Json::Object();
    entry.Set("record", holder.record).Set("token", holder.token).Set("fence", holder.fence);
    holders.Append(std::move(entry));
  }
  const std::string note =
      Json::Object().Set("format", kNoteFormat).Set("holders", std::move(holders)).Dump();
  WriteCall call(holders_.empty() ? Write::Delete(path_) : Write::Put(path_, note));
  call.write.if_absent = !version_;
  call.write.if_version = version_;
  call.timeout = Fresh().timeout;
  // It is asked only before the write is sent, and so while this coroutine waits.
  call.precondition = [this] { return CheckSameSession(); };
  const auto written = co_await core_.Submit(std::move(call));
  co_return written.status();
}

}  // namespace metastore::internal
