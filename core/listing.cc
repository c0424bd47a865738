// Store::List. The first page reads the parent's names, and each page reads its share of their
// records. Those are ordinary reads, so they wait out an outage and follow a migration.
#include <metastore/store.h>

#include <algorithm>

#include "core/path.h"
#include "core/store_core.h"

namespace metastore {
namespace internal {

struct ListedNames {
  // The store that they came from.
  std::weak_ptr<StoreCore> core;
  std::vector<std::string> sorted;
};

// Reads one page. Belongs to the loop.
class PageReader {
 public:
  static Future<ListPage> Read(std::shared_ptr<StoreCore> core, ListCursor cursor,
                               ListOptions options) {
    PageReader reader(std::move(core), std::move(cursor), options);
    const absl::Status filled = co_await reader.Fill();
    METASTORE_CO_CHECK(filled);
    co_return std::move(reader.page_);
  }

 private:
  // A value's size is known only once it has been read. So this many of the largest values bound
  // the memory that a page takes beyond its `max_bytes`.
  static constexpr std::size_t kMostReadsAtOnce = 64;

  PageReader(std::shared_ptr<StoreCore> core, ListCursor cursor, ListOptions options)
      : core_(std::move(core)),
        cursor_(std::move(cursor)),
        options_(options),
        reading_{.fresh = options.fresh, .timeout = options.timeout} {}

  Future<void> Fill() {
    if (!cursor_.names_ || cursor_.names_->core.lock() != core_) {
      auto listed = co_await core_->Children(cursor_.path_, reading_);
      METASTORE_CO_CHECK(listed);
      const auto names = std::make_shared<ListedNames>();
      names->core = core_;
      names->sorted = *std::move(listed);
      cursor_.names_ = names;
    }
    const std::vector<std::string>& names = cursor_.names_->sorted;
    auto next = std::ranges::upper_bound(names, cursor_.after_);
    while (next != names.end()) {
      const std::size_t count = std::min<std::size_t>(ReadsThatMayFit(), names.end() - next);
      std::vector<Future<std::optional<Child>>> reads;
      for (std::size_t i = 0; i < count; ++i) {
        reads.push_back(ReadChild(core_, cursor_.path_, *next++, reading_));
      }
      bool full = count == 0;
      for (std::size_t i = 0; i < count && !full; ++i) {
        Future<std::optional<Child>>& read = reads[i];
        auto child = co_await read;
        METASTORE_CO_CHECK(child);
        full = child->has_value() && !Append(**std::move(child));
      }
      if (!full) continue;
      cursor_.after_ = page_.children.back().name;
      page_.next = cursor_;
      break;
    }
    co_return absl::OkStatus();
  }

  // It guesses from the largest child so far, so that few values are read and then left to the next
  // page. 0 once the page has its `limit`.
  std::size_t ReadsThatMayFit() const {
    const std::size_t room = options_.max_bytes - std::min(bytes_, options_.max_bytes);
    const std::size_t guess = room / (largest_ == 0 ? kMaxValueBytes : largest_);
    return std::min(std::clamp<std::size_t>(guess, 1, kMostReadsAtOnce),
                    options_.limit - page_.children.size());
  }

  // False if there is no room for it.
  bool Append(Child child) {
    const std::size_t size = child.name.size() + (child.record ? child.record->value.size() : 0);
    if (!page_.children.empty() && bytes_ + size > options_.max_bytes) return false;
    bytes_ += size;
    largest_ = std::max(largest_, size);
    page_.children.push_back(std::move(child));
    return true;
  }

  // A name without a record is either an implied parent, or has been deleted since it was listed.
  // Only the first has children.
  static Future<std::optional<Child>> ReadChild(std::shared_ptr<StoreCore> core, std::string parent,
                                                std::string name, ReadOptions options) {
    const std::string path = JoinPath(parent, name);
    auto record = co_await core->Get(path, options);
    METASTORE_CO_CHECK(record);
    if (!record->has_value()) {
      const auto below = co_await core->Children(path, options);
      METASTORE_CO_CHECK(below);
      // It may have been given a record, and then lost its children, between the two reads.
      if (below->empty()) record = co_await core->Get(path, options);
      METASTORE_CO_CHECK(record);
      if (below->empty() && !record->has_value()) co_return std::optional<Child>();
    }
    std::optional<Child> child(std::in_place);
    child->name = std::move(name);
    child->record = *std::move(record);
    co_return child;
  }

  const std::shared_ptr<StoreCore> core_;
  ListCursor cursor_;
  const ListOptions options_;
  const ReadOptions reading_;
  ListPage page_;
  std::size_t bytes_ = 0;
  std::size_t largest_ = 0;
};

}  // namespace internal

Future<ListPage> Store::List(std::string_view path, ListOptions options) const {
  return List(ListCursor(std::string(path)), options);
}

Future<ListPage> Store::List(const ListCursor& cursor, ListOptions options) const {
  const std::shared_ptr<internal::StoreCore>& core = internal::StoreAccess::CoreOf(*this);
  absl::Status status = ValidatePath(cursor.path());
  if (status.ok() && (options.limit == 0 || options.max_bytes == 0)) {
    status = MakeError(Error::kInvalidArgument, "a page's limit and max_bytes must be above 0");
  }
  if (!status.ok()) return core->Refuse<ListPage>(std::move(status));
  return core->Run(
      [core, cursor, options] { return internal::PageReader::Read(core, cursor, options); });
}

}  // namespace metastore
