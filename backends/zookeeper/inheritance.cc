#include "backends/zookeeper/inheritance.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <utility>

#include "core/credentials.h"
#include "core/path.h"
#include "core/text.h"

namespace metastore::internal::zk {
namespace {

Verdict CannotCopy(const std::vector<Op>& ops, std::size_t culprit) {
  const std::string& path = ops[culprit].path;
  const std::string why = fmt::format(
      "cannot create the znode {} without locking others out: the ACL of {} cannot be copied, "
      "since ZooKeeper hides it from a login without the admin right, or it is over {} bytes; use "
      "a login with that right, or give the credentials an acl that admits the service",
      Quote(path), Quote(ParentOf(path)), FormatCount(kMaxAclBytes));
  return {.code = Code::kNoAuth,
          .culprit = culprit,
          .explanation = MakeError(Error::kPermissionDenied, why)};
}

// Whether everyone in `shown` may read a node that `username` creates with `acl`. Digest entries
// are compared by user, since the server may have hidden their hashes.
bool LetsAllRead(const std::vector<Acl>& acl, const std::vector<Acl>& shown,
                 std::string_view username) {
  const auto who = [](const Acl& entry) {
    return entry.scheme == "digest" ? entry.id.substr(0, entry.id.find(':')) : entry.id;
  };
  const auto may_read = [&](const Acl& reader) {
    if (reader.scheme == "digest" && who(reader) == username) return true;
    return std::ranges::any_of(acl, [&](const Acl& entry) {
      const bool names = entry.scheme == reader.scheme && who(entry) == who(reader);
      return (entry.permissions & Acl::kRead) != 0 && (names || entry.scheme == "world");
    });
  };
  // A list that may not be read could have anyone in it.
  return shown.empty() ? may_read({"world", "anyone", Acl::kRead})
                       : std::ranges::all_of(shown, may_read);
}

}  // namespace

InheritedAcl Inherit(std::vector<Acl> shown, std::string_view username, bool shared) {
  InheritedAcl inherited;
  inherited.complete = !shown.empty();
  bool admits_creator = IsOpen(shown);
  for (Acl& entry : shown) {
    const bool digest = entry.scheme == "digest";
    const bool own = digest && entry.id.starts_with(fmt::format("{}:", username));
    // The server shows "x" for each hash unless the reader may administer the node.
    if (digest && entry.id.ends_with(":x")) {
      inherited.complete = inherited.complete && own;
      continue;
    }
    const bool creator = own || entry.scheme == "auth";
    admits_creator = admits_creator || (creator && entry.permissions == Acl::kAll);
    if (shared && (entry.permissions & Acl::kCreate) != 0) {
      entry.permissions |= Acl::kAll & ~Acl::kAdmin;
    }
    inherited.acl.push_back(std::move(entry));
  }
  if (AclBytes(inherited.acl, username) > kMaxAclBytes) {
    inherited.acl.clear();
    inherited.complete = admits_creator = false;
  }
  if (!admits_creator) inherited.acl.push_back({"auth", "", Acl::kAll});
  return inherited;
}

AclInheritance::AclInheritance(const BackendContext& context, const Chroot& chroot,
                               ZooKeeperSession& session)
    : mode_(context.inherit_acls),
      has_acl_(!Trim(context.credentials.acl).empty()),
      has_login_(HasLogin(context.credentials)),
      enabled_(has_login_ && (!has_acl_ || mode_ == InheritAcls::kAlways)),
      private_root_(chroot.ToServer(kPrivateRoot)),
      session_(session) {}

bool AclInheritance::IsEvictionRequest(const Op& op) const {
  return op.path.starts_with(private_root_) &&
         std::string_view(op.path).substr(private_root_.size()).starts_with("/evict-");
}

bool AclInheritance::Inherits(const Op& op) const {
  if (op.kind != Op::Kind::kCreate || !op.acl.empty()) return false;
  if (has_acl_ && IsEvictionRequest(op)) return true;
  if (!enabled_) return false;
  if (mode_ == InheritAcls::kAlways) return true;
  if (op.path == private_root_) return mode_ == InheritAcls::kOwnRecords;
  return IsWithin(op.path, private_root_);
}

Future<std::optional<Verdict>> AclInheritance::Assign(std::vector<Op>& ops) {
  std::optional<Verdict> refusal;
  const auto inherits = [this](const Op& op) { return Inherits(op); };
  if (std::ranges::none_of(ops, inherits)) co_return refusal;

  // The lists of the parents. A parent that the transaction itself creates has none to read.
  std::map<std::string_view, Connection::AclReply> lists;
  std::vector<std::string> existing;
  for (const Op& op : ops) {
    if (Inherits(op) && lists.try_emplace(ParentOf(op.path)).second) {
      existing.emplace_back(ParentOf(op.path));
    }
    if (op.kind == Op::Kind::kCreate && !op.sequential) lists.try_emplace(op.path);
  }
  const auto connection = session_.connection();
  METASTORE_CO_CHECK(connection);
  auto replies = co_await (*connection)->ReadAcls(existing);
  METASTORE_CO_CHECK(replies);
  for (std::size_t i = 0; i < existing.size(); ++i) lists[existing[i]] = std::move((*replies)[i]);

  const Access& access = session_.access();
  for (std::size_t i = 0; i < ops.size() && !refusal; ++i) {
    Op& op = ops[i];
    if (Inherits(op)) {
      const Connection::AclReply& parent = lists[ParentOf(op.path)];
      InheritedAcl inherited = Inherit(parent.acl, access.username, op.path == private_root_);
      if (parent.code != Code::kOk && parent.code != Code::kNoAuth) {
        refusal = Verdict{.code = parent.code, .culprit = i};
      } else if (!inherited.complete && has_acl_) {
        inherited.acl.clear();
        if (IsEvictionRequest(op) && !LetsAllRead(access.acl, parent.acl, access.username)) {
          refusal = CannotCopy(ops, i);
        }
      } else if (!inherited.complete && IsEvictionRequest(op)) {
        refusal = CannotCopy(ops, i);
      } else if (!inherited.complete && !op.ephemeral && mode_ != InheritAcls::kNever) {
        // An ephemeral node leaves with its creator, and a service may protect what it makes.
        refusal = CannotCopy(ops, i);
      }
      // The server rejects "auth" from a connection that has no identity.
      if (!has_login_) std::erase(inherited.acl, Acl{"auth", "", Acl::kAll});
      op.acl = std::move(inherited.acl);
    }
    if (op.kind == Op::Kind::kCreate && !op.sequential) {
      lists[op.path].code = Code::kOk;
      lists[op.path].acl = op.acl.empty() ? access.acl : op.acl;
    }
  }
  co_return refusal;
}

}  // namespace metastore::internal::zk
