// An item is a persistent record, and its claim is a resource lock of the same name. Only Done
// deletes an item, and names never repeat, so a delete that lands late cannot hit another item.
#include <fmt/core.h>
#include <metastore/work_queue.h>

#include <algorithm>

#include "core/path.h"
#include "core/text.h"
#include "locks/resource_lock_impl.h"
#include "recipes/common.h"
#include "recipes/waiting.h"

namespace metastore {
namespace internal {
namespace {

// An item's name is its format, 16 random hexadecimal digits, and a sequence number. The number
// only says which items are older, so it does no harm if a lower one appears later.
constexpr std::string_view kItemFormat = "v1-";
constexpr std::size_t kItemNumberOffset = kItemFormat.size() + 17;
// How long a Take may go on after its wait has run out.
constexpr Duration kLastLook = std::chrono::seconds(1);

std::string ItemPrefix(std::string_view queue, std::uint64_t random) {
  return fmt::format("{}/{}{:016x}-", JoinPath(queue, "items"), kItemFormat, random);
}

std::optional<std::uint64_t> ItemNumber(std::string_view name) {
  if (!name.starts_with(kItemFormat) || name.size() < kItemNumberOffset) return std::nullopt;
  return ParseNumber<std::uint64_t>(name.substr(kItemNumberOffset));
}

absl::Status CheckQueuePath(std::string_view path) {
  if (absl::Status valid = CheckUserPath(path); !valid.ok()) return valid;
  // That leaves room for the longest name below it, which is that of a waiting worker.
  return ValidatePath(JoinPath(path, std::string(100, 'x')));
}

Future<std::string> AddItem(std::shared_ptr<StoreCore> core, std::string queue, std::string value) {
  auto call =
      MakePut(ItemPrefix(queue, core->loop()->Random()), std::move(value), {.sequential = true});
  METASTORE_CO_CHECK(call);
  Future<Written> writing = core->Submit(*std::move(call));
  const Result<Written> written = co_await writing;
  METASTORE_CO_CHECK(written);
  co_return std::string(NameOf(written->path));
}

Future<void> FinishItem(std::shared_ptr<LockBase> claim, std::string item) {
  WriteCall call(Write::Delete(item));
  call.precondition = [claim, item] {
    if (claim->ValidToken()) return absl::OkStatus();
    return MakeError(Error::kLockLost, fmt::format("the claim on {} is not held", Quote(item)));
  };
  const absl::Status held = call.precondition();
  METASTORE_CO_CHECK(held);
  Future<void> deleting = EnsureDeleted(claim->core().shared_from_this(), std::move(call));
  const absl::Status deleted = co_await deleting;
  METASTORE_CO_CHECK(deleted);
  // The item is gone, so no one waits for the claim's record.
  claim->Release().Detach();
  co_return absl::OkStatus();
}

}  // namespace

// The looks of one Take. A claim that the caller never gets is released along with this.
struct ItemSearch {
  ItemSearch(std::shared_ptr<StoreCore> open, std::string_view queue)
      : core(std::move(open)),
        path(queue),
        items(JoinPath(queue, "items")),
        claims(JoinPath(queue, "claims")) {}

  Future<bool> ClaimAny() {
    Future<std::vector<std::string>> listing_claims = core->Children(claims, {.fresh = true});
    Future<std::vector<std::string>> listing_items = core->Children(items, {.fresh = true});
    const auto claimed = co_await listing_claims;
    METASTORE_CO_CHECK(claimed);
    const auto names = co_await listing_items;
    METASTORE_CO_CHECK(names);

    std::vector<std::pair<std::uint64_t, std::string_view>> free;
    std::string_view unknown;
    for (const std::string& name : *names) {
      const std::optional<std::uint64_t> number = ItemNumber(name);
      if (!number) unknown = name;
      if (number && !std::ranges::binary_search(*claimed, name)) free.emplace_back(*number, name);
    }
    std::ranges::sort(free);
    // Rivals that see the same list would go on to lose the same races, so each loss widens the
    // choice.
    for (std::size_t choice = 1; !free.empty(); choice = std::min(choice * 4, free.size())) {
      const auto pick = free.begin() + static_cast<std::ptrdiff_t>(core->loop()->Random() % choice);
      Future<bool> claiming = Claim(std::string(pick->second));
      Result<bool> won = co_await claiming;
      if (!won.ok() || *won) co_return won;
      free.erase(pick);
    }
    if (unknown.empty()) co_return false;
    co_return MakeError(Error::kCorrupt,
                        fmt::format("{} is no item of format 1; delete it, or use a later release",
                                    Quote(JoinPath(items, unknown))));
  }

  Future<bool> Claim(std::string id) {
    const auto lock =
        std::make_shared<ResourceLockImpl>(core, JoinPath(claims, id), core->options().name);
    // While a claim's record is gone, another worker can finish the item and release its own claim.
    lock->DisableHealing();
    WorkItem item(lock);
    Future<void> acquiring = lock->Acquire({}, nullptr);
    const absl::Status granted = co_await acquiring;
    if (ErrorOf(granted) == Error::kLockBusy) co_return false;
    METASTORE_CO_CHECK(granted);

    // A worker deletes its item before its claim, so this shows whether the item is done.
    item.item_path_ = JoinPath(items, id);
    Future<std::optional<Record>> reading = core->Get(item.item_path_, {.fresh = true});
    auto record = co_await reading;
    METASTORE_CO_CHECK(record);
    if (!*record) co_return false;
    if (!item.ValidToken()) co_return MakeError(Error::kSessionLost, "the session ended");
    item.id_ = std::move(id);
    item.value_ = std::move((*record)->value);
    found = std::move(item);
    co_return true;
  }

  const std::shared_ptr<StoreCore> core;
  const std::string path;
  const std::string items;
  const std::string claims;
  std::optional<WorkItem> found;
};

namespace {

Future<std::optional<WorkItem>> AwaitItem(std::shared_ptr<StoreCore> core, std::string path,
                                          WaitOptions options, std::stop_token cancel) {
  const auto search = std::make_shared<ItemSearch>(core, path);
  const auto waiters = std::make_shared<PathWaiters>(core, path);
  Look look = [search] { return search->ClaimAny(); };
  Future<bool> waiting = waiters->Until(std::move(look), options, std::move(cancel));
  const Result<bool> any = co_await waiting;
  METASTORE_CO_CHECK(any);
  if (!*any) co_return std::nullopt;
  co_return std::move(search->found);
}

// Idle workers queue for a mutex, and only its holder watches for items, so that a new item wakes
// one worker. Claims alone keep items apart, so a worker that fails to get the mutex, or loses it,
// just watches as well.
Future<std::optional<WorkItem>> TakeItem(std::shared_ptr<StoreCore> core, std::string path,
                                         std::optional<Mutex> idle, WaitOptions options,
                                         std::stop_token cancel) {
  const Time until = core->DeadlineFor(options.wait);
  const auto left = [&] {
    return options.wait ? std::optional(until - core->loop()->Now()) : std::nullopt;
  };
  const WaitOptions once{.wait = Duration::zero(), .timeout = options.timeout};
  Future<std::optional<WorkItem>> trying = AwaitItem(core, path, once, cancel);
  auto item = co_await trying;
  if (!item.ok() || *item || left().value_or(Duration::max()) <= Duration::zero()) co_return item;

  Future<LockHandle> queueing = idle->Lock({.wait = left()}, cancel);
  // A call that waits must not keep its store open.
  idle.reset();
  const Result<LockHandle> turn = co_await queueing;
  // The store has answered once, so from here on an outage is no error. There is one more look even
  // if the time is up, since the worker ahead may be frozen.
  const Duration patience = std::max(left().value_or(Duration::max()), kLastLook);
  const WaitOptions rest{.wait = left(), .timeout = patience};
  Future<std::optional<WorkItem>> waiting = AwaitItem(core, path, rest, cancel);
  item = co_await waiting;
  if (ErrorOf(item) == Error::kTimeout || ErrorOf(item) == Error::kUnavailable) {
    co_return std::nullopt;
  }
  co_return item;
}

}  // namespace
}  // namespace internal

Future<void> WorkItem::Done() const {
  if (!impl()) return Future<void>::Ready(MakeError(Error::kLockLost, "no item is claimed"));
  return impl()->core().Run(
      [claim = impl(), item = item_path_] { return internal::FinishItem(claim, item); });
}

Future<std::string> WorkQueue::Add(std::string value) const {
  const auto& core = internal::StoreAccess::CoreOf(store_);
  if (absl::Status valid = internal::CheckQueuePath(path_); !valid.ok()) {
    return core->Refuse<std::string>(std::move(valid));
  }
  const std::size_t bytes = path_.size() + value.size();
  auto add = [core, path = path_, value = std::move(value)]() mutable {
    return internal::AddItem(core, path, std::move(value));
  };
  return core->Run(std::move(add), bytes);
}

Future<std::optional<WorkItem>> WorkQueue::Take(WaitOptions options, std::stop_token cancel) const {
  const auto& core = internal::StoreAccess::CoreOf(store_);
  absl::Status valid = internal::CheckQueuePath(path_);
  if (valid.ok()) valid = internal::CheckLockRecord(*core, internal::JoinPath(path_, "claims"), "");
  if (!valid.ok()) return core->Refuse<std::optional<WorkItem>>(std::move(valid));
  return core->Run([core, path = path_, idle = Mutex(store_, internal::JoinPath(path_, "idle")),
                    options, cancel = std::move(cancel)] {
    return internal::TakeItem(core, path, idle, options, cancel);
  });
}

}  // namespace metastore
