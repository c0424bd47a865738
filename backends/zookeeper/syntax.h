// ZooKeeper's text formats: access lists and ensemble configurations. Pure functions.
#pragma once

#include <metastore/ensemble.h>
#include <metastore/options.h>
#include <metastore/url.h>

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "backends/zookeeper/protocol.h"

namespace metastore::internal::zk {

// PEM files, as in Credentials. Each may be empty.
struct TlsFiles {
  std::string ca_file;
  std::string cert_file;
  std::string key_file;
  bool system_roots = false;
};

struct SaslLogin {
  const char* mechanism() const { return kerberos ? "GSSAPI" : "DIGEST-MD5"; }

  bool kerberos = false;
  // The two parts of the server's principal. Without a host, it is that of each server.
  std::string service = "zookeeper";
  std::string service_host;
  // For Kerberos. Each may be empty.
  std::string keytab_file;
  std::string principal;
  // For DIGEST-MD5.
  std::string username;
  std::string password;
};

// Credentials, as a connection uses them.
struct Access {
  // For the digest scheme, which is not SASL's DIGEST-MD5.
  std::string username;
  std::string digest;        // "user:password", or empty
  std::string extra_digest;  // likewise, from kExtraLoginPrefix
  std::vector<Acl> acl;      // for every node that is created
  std::optional<TlsFiles> tls;
  std::optional<SaslLogin> sasl;
  // At most what the entries for the SASL login and the certificate take, which a server puts in
  // place of an "auth" entry. It is known once there is a connection.
  std::size_t identity_bytes = 0;
};

// Refuses fields that ZooKeeper has no use for, and a malformed access list.
absl::StatusOr<Access> ToAccess(const Credentials& credentials);

// At most what `acl` adds to a create by `username`, once the server has expanded it.
std::size_t AclBytes(const std::vector<Acl>& acl, std::string_view username);
// Likewise, with all the identities of `access`.
std::size_t AclBytes(const std::vector<Acl>& acl, const Access& access);
inline std::size_t AclBytes(const Access& access) { return AclBytes(access.acl, access); }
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
