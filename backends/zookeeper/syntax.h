// ZooKeeper's text formats: access lists and ensemble configurations. Pure functions.
#pragma once

#include <metastore/ensemble.h>
#include <metastore/options.h>
#include <metastore/url.h>

#include <string>
#include <string_view>
#include <vector>

#include "backends/zookeeper/protocol.h"

namespace metastore::internal::zk {

// Credentials, as a connection uses them.
struct Access {
  std::string username;
  std::string digest;    // "user:password", or empty
  std::vector<Acl> acl;  // for every node that is created
};

// Refuses fields that ZooKeeper has no use for, and a malformed access list.
absl::StatusOr<Access> ToAccess(const Credentials& credentials);

// At most what `acl` adds to a create by `username`, once the server has expanded it.
std::size_t AclBytes(const std::vector<Acl>& acl, std::string_view username);
inline std::size_t AclBytes(const Access& access) { return AclBytes(access.acl, access.username); }
// Whether anyone may do anything.
bool IsOpen(const std::vector<Acl>& acl);
// Whether `acl`, as the server showed it to `username`, proves that the password is wrong.
bool ShowsWrongPassword(const std::vector<Acl>& acl, std::string_view username);

// "server.4=host:2888:3888:observer;2181", where "server.", the role and the client's part are
// optional. The client's address gets the server's host if it names none.
absl::StatusOr<EnsembleServer> ParseServer(std::string_view line);
// The value of kConfigPath.
absl::StatusOr<Ensemble> ParseEnsemble(std::string_view config);
// Of the servers that have one. An address such as "localhost" means the machine of `source`, the
// server that gave the configuration, so it is left out unless that is this machine.
std::vector<HostPort> ClientAddresses(const Ensemble& ensemble, const HostPort& source);

}  // namespace metastore::internal::zk
