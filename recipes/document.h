// Recipes whose whole state is one JSON record, with a format version and a generation.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "core/json.h"
#include "recipes/rewriter.h"
#include "recipes/view.h"

namespace metastore::internal {

// kCorrupt: the document has no `field` that is `expected`, such as "a list of names".
absl::Status Malformed(std::string_view field, std::string_view expected);

// An object of a format that this release reads.
absl::StatusOr<Json> ParseDocument(std::string_view bytes);
// The whole number, 0 or more, in `object[field]`.
absl::StatusOr<std::uint64_t> CountIn(const Json& object, std::string_view field);
// An object with the format version, and `generation` raised by one.
Json NextDocument(std::uint64_t generation);

// The Decoder for a state that `parse` reads from a document.
template <typename State, absl::StatusOr<State> (*parse)(const Json&)>
absl::StatusOr<Erased> DecodeDocument(const Record& record) {
  const absl::StatusOr<Json> json = ParseDocument(record.value);
  if (!json.ok()) return json.status();
  absl::StatusOr<State> state = parse(*json);
  if (!state.ok()) return state.status();
  return Erased(std::make_shared<State>(*std::move(state)));
}

// The state that a decoder gave, or that of a document which does not exist.
template <typename State>
State StateOf(const Erased& decoded) {
  return decoded ? *Unerase<State>(decoded) : State();
}

template <typename State>
std::uint64_t GenerationOf(const Erased& decoded) {
  return Unerase<State>(decoded)->generation;
}

// The next document for a decoded one, which is null if there is none; or nullopt to leave it.
using DocumentEdit = std::function<absl::StatusOr<std::optional<Json>>(const Erased& decoded)>;
Edit EditDocument(std::string path, Decoder decoder, DocumentEdit edit);

// A document that is followed in memory. It keeps the store open.
class Document {
 public:
  Document(const Store& store, std::string_view path, Decoder decoder, View::Generation generation);

  // Any thread.
  StoreCore& core() const { return view_->core(); }
  const std::string& path() const { return view_->root(); }
  View& view() const { return *view_; }
  View::RowPtr row() const { return view_->Find(path()); }

  // These belong to the loop, and fail with kCorrupt if the document cannot be read or has gone
  // back. When they complete, `row` is at least as new as the call.
  Future<void> Start() const { return Checked(view_->Start()); }
  Future<void> Refresh() const { return Checked(view_->Refresh()); }
  Future<void> Change(DocumentEdit edit, InDoubt in_doubt) const;

 private:
  Future<void> Checked(Future<void> read) const;

  std::shared_ptr<View> view_;
  std::shared_ptr<Rewriter> rewriter_;
  Decoder decoder_;
};

}  // namespace metastore::internal
