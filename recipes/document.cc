#include "recipes/document.h"

#include <fmt/core.h>

#include <limits>
#include <utility>

namespace metastore::internal {
namespace {

constexpr std::uint64_t kFormat = 1;

}  // namespace

absl::Status CheckJsonDepth(std::string_view json) {
  constexpr int kDeepest = 100;
  int depth = 0;
  bool quoted = false;
  bool escaped = false;
  for (const char c : json) {
    if (std::exchange(escaped, false)) continue;
    if (c == '"') quoted = !quoted;
    if (quoted) {
      escaped = c == '\\';
    } else if (c == ']' || c == '}') {
      --depth;
    } else if ((c == '[' || c == '{') && ++depth > kDeepest) {
      return MakeError(Error::kCorrupt, fmt::format("it nests more than {} levels deep", kDeepest));
    }
  }
  return absl::OkStatus();
}

absl::Status Malformed(std::string_view field, std::string_view expected) {
  return MakeError(Error::kCorrupt, fmt::format("its \"{}\" is not {}", field, expected));
}

absl::StatusOr<Json> ParseDocument(std::string_view bytes) {
  absl::StatusOr<Json> json = Json::Parse(bytes);
  if (!json.ok()) return json;
  const absl::StatusOr<std::uint64_t> format = CountIn(*json, "format");
  if (!format.ok()) return format.status();
  if (*format == kFormat) return json;
  return MakeError(Error::kCorrupt, fmt::format("it has format {}, and this release reads only {}",
                                                *format, kFormat));
}

absl::StatusOr<std::uint64_t> CountIn(const Json& object, std::string_view field) {
  const std::optional<std::int64_t> count = object[field].AsInteger();
  // The largest is left out, so that adding one is always safe.
  if (count && *count >= 0 && *count < std::numeric_limits<std::int64_t>::max()) return *count;
  return Malformed(field, "a whole number of 0 or more");
}

Json NextDocument(std::uint64_t generation) {
  return Json::Object().Set("format", kFormat).Set("generation", generation + 1);
}

Edit EditDocument(std::string path, Decoder decoder, DocumentEdit edit) {
  return [path = std::move(path), decoder, edit = std::move(edit)](
             const std::optional<Record>& found) -> absl::StatusOr<std::optional<std::string>> {
    const absl::StatusOr<Erased> decoded =
        found && !IsBlank(*found) ? Decode(decoder, path, *found) : Erased();
    if (!decoded.ok()) return decoded.status();
    const absl::StatusOr<std::optional<Json>> next = edit(*decoded);
    if (!next.ok()) return Annotate(next.status(), path);
    if (!*next) return std::nullopt;
    if (!CountIn(**next, "generation").ok()) {
      return MakeError(Error::kOverloaded,
                       fmt::format("{}: its generations are used up; move to another path", path));
    }
    return (*next)->Dump();
  };
}

Document::Document(const Store& store, std::string_view path, Decoder decoder,
                   View::Generation generation)
    : view_(View::Make(store, path, View::Extent::kRecord, decoder, generation)),
      rewriter_(std::make_shared<Rewriter>(StoreAccess::CoreOf(store))),
      decoder_(decoder) {}

Future<void> Document::Change(DocumentEdit edit, InDoubt in_doubt) const {
  const std::shared_ptr<View> view = view_;
  Edit checked =
      [view, next = EditDocument(path(), decoder_, std::move(edit))](
          const std::optional<Record>& found) -> absl::StatusOr<std::optional<std::string>> {
    const absl::Status current = found ? view->CheckNotOutdated(*found) : absl::OkStatus();
    if (!current.ok()) return current;
    return next(found);
  };
  Future<std::optional<Record>> writing = rewriter_->Rewrite(path(), std::move(checked), in_doubt);
  const Result<std::optional<Record>> written = co_await std::move(writing);
  METASTORE_CO_CHECK(written);
  const absl::Status shown = co_await view->Refresh();
  if (shown.ok()) co_return shown;
  co_return Unsettled(fmt::format("{} was changed, but could not be read back", view->root()),
                      shown);
}

Future<void> Document::Checked(Future<void> read) const {
  const std::shared_ptr<View> view = view_;
  const absl::Status status = co_await std::move(read);
  METASTORE_CO_CHECK(status);
  co_return view->Find(view->root())->problem;
}

}  // namespace metastore::internal
