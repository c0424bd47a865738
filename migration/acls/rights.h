// What access lists grant, and to whom. A restore and a move both ask here.
#pragma once

#include <metastore/backend.h>

#include <memory>
#include <set>
#include <string>
#include <vector>

#include "core/session.h"

namespace metastore::internal {

using ListPtr = std::shared_ptr<const AccessList>;

// The list that lets everyone do anything.
const ListPtr& OpenList();
// The order of the entries means nothing.
bool SameList(const AccessList& left, const AccessList& right);
// What `list` grants to a client whose logins are `logins`.
std::int32_t RightsOf(const AccessList& list, const AccessList& logins);
// Whether `next` may let someone read a record, or take that right, whom `present` does not.
bool AdmitsNewReaders(const AccessList& present, const AccessList& next);

// The rest is for a store with Traits::access_lists.

// Who a session is to its store.
struct Identity {
  Identity() = default;
  bool MayDoAll(const AccessList& list) const {
    return exempt || RightsOf(list, logins) == AccessEntry::kAll;
  }

  // Each has every right. There are none without a login.
  AccessList logins;
  // No list binds it, as none binds an administrator.
  bool exempt = false;
};

// Only the store knows, so this creates a record of the library's for a moment and looks at it.
Future<Identity> FindIdentity(std::shared_ptr<Session> store);

// kPermissionDenied unless a client is, to `target`, all that it is to `source`.
Future<void> CheckSameLogins(std::shared_ptr<Session> source, std::shared_ptr<Session> target);

// Those of `paths` that do not exist. It takes no right to read them.
Future<std::set<std::string>> FindAbsent(std::shared_ptr<Session> store,
                                         std::set<std::string> paths);
// As Backend::GetAccessLists, for one path.
Future<AccessList> ReadList(std::shared_ptr<Session> store, std::string path);
// For each list: kInvalidArgument if the store would refuse it. This changes nothing.
Future<std::vector<absl::Status>> TryLists(std::shared_ptr<Session> store,
                                           std::vector<ListPtr> lists);
// What gives `list` to the library's persistent records, and to this session's own.
Future<std::vector<AccessChange>> ChangesToOwnRecords(std::shared_ptr<Session> store, ListPtr list);

}  // namespace metastore::internal
