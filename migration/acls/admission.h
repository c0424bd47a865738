// Whether the access lists that a store already has would lock a client out. The coordinator picks
// one record for each list, and each client tries those under its own credentials.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "migration/acls/rights.h"

namespace metastore::internal {

// One record for each list that takes a login to read and write.
class ListSamples {
 public:
  void Add(const std::string& path, const AccessList& list);
  // None if there are too many lists, since a client's own could then be among those left out.
  std::vector<std::string> paths() const;

 private:
  std::vector<AccessList> lists_;
  std::vector<std::string> paths_;
};

// kPermissionDenied if `store` lets its session read and write none of the records at `paths`. One
// is enough, since services with different logins may share a store. This changes nothing.
Future<void> CheckAdmitted(std::shared_ptr<Session> store, std::vector<std::string> paths);

}  // namespace metastore::internal
