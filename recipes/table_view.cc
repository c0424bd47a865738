#include <metastore/table_view.h>

#include "recipes/common.h"
#include "recipes/view.h"

namespace metastore::internal {
namespace {

Erased ValueOf(const View::RowPtr& row) { return row ? row->value : nullptr; }

}  // namespace

void TableCore::Open(const Store& store, std::string_view root, Decoder decoder,
                     Done<TableCore> done) {
  auto view = View::Make(store, root, View::Extent::kSubtree, decoder);
  view->core().RunInto(std::move(done), [view] { return After(view->Start(), TableCore(view)); });
}

Erased TableCore::Get(std::string_view path) const { return ValueOf(view_->Find(path)); }

std::vector<std::pair<std::string, Erased>> TableCore::Entries() const {
  std::vector<std::pair<std::string, Erased>> entries;
  for (const auto& [path, row] : view_->rows()) {
    if (row->value) entries.emplace_back(path, row->value);
  }
  return entries;
}

std::map<std::string, absl::Status> TableCore::Problems() const {
  std::map<std::string, absl::Status> problems;
  for (const auto& [path, row] : view_->rows()) {
    if (!row->problem.ok()) problems.emplace(path, row->problem);
  }
  return problems;
}

Future<void> TableCore::Refresh() const {
  return view_->core().Run([view = view_] { return view->Refresh(); });
}

Subscription TableCore::OnChange(Listener listener) const {
  return view_->Subscribe([listener = std::move(listener)](const std::string& path,
                                                           const View::RowPtr& before,
                                                           const View::RowPtr& after) {
    // A record that turns corrupt keeps its value, which is no change.
    if (ValueOf(before) != ValueOf(after)) listener(path, ValueOf(after));
  });
}

}  // namespace metastore::internal
