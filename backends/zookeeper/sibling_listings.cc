#include "backends/zookeeper/sibling_listings.h"

#include <string>
#include <utility>

#include "core/path.h"

namespace metastore::internal::zk {
namespace {

struct Wanted {
  std::string parent;
  Promise<std::vector<std::string>> names;
};

// The listings of the root and of the library's own records leave some names out.
bool WantsListing(const Write& write) {
  return write.siblings && ParentOf(write.path) != "/" && !IsPrivate(write.path);
}

// The session's server may have shown more than the side connection's has yet.
Future<std::vector<Node>> Noting(Future<std::vector<Node>> listing,
                                 std::shared_ptr<Reader> reader) {
  auto nodes = co_await listing;
  reader->NoteWrite();
  co_return nodes;
}

Background HandOut(Future<std::vector<Node>> listing, std::vector<Wanted> wanted) {
  auto nodes = co_await listing;
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    if (!nodes.ok()) {
      wanted[i].names.Set(nodes.status());
    } else if (Node& node = (*nodes)[i]; node.code == Code::kOk || node.code == Code::kNoNode) {
      wanted[i].names.Set(std::move(node.children));
    } else {
      wanted[i].names.Set(ToStatus(node.code, wanted[i].parent));
    }
  }
}

}  // namespace

void SiblingListings::OnSent(Channel& channel) {
  if (writes_.size() != 1 || !WantsListing(*writes_[0])) return;
  if (!writes_[0]->siblings_may_overtake_events) return;
  const std::string parent = chroot_.ToServer(ParentOf(writes_[0]->path));
  behind_ = channel.Read(Query::kChildren, std::span(&parent, 1));
}

void SiblingListings::Deliver(const std::vector<Result<Written>>& results, Reader& reader) {
  std::vector<Wanted> wanted;
  std::vector<std::string> parents;
  for (std::size_t i = 0; i < writes_.size(); ++i) {
    if (!WantsListing(*writes_[i]) || !results[i].ok()) continue;
    Wanted& one = wanted.emplace_back();
    one.parent = ParentOf(writes_[i]->path);
    parents.push_back(chroot_.ToServer(one.parent));
    *writes_[i]->siblings = one.names.future();
  }
  if (wanted.empty()) return;
  HandOut(behind_ ? Noting(*std::move(behind_), reader.shared_from_this())
                  : reader.Read(Query::kChildren, std::move(parents), /*fresh=*/false),
          std::move(wanted));
}

}  // namespace metastore::internal::zk
