// How a store is opened.
#pragma once

#include <metastore/capabilities.h>
#include <metastore/executor.h>

#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <string>

namespace spdlog {
class logger;
}

namespace metastore {

class Backend;
struct BackendContext;

// What one endpoint asks of its clients. A backend refuses fields that it cannot honour.
struct Credentials {
  Credentials() = default;

  // An etcd user. On ZooKeeper, a login by its digest scheme, or by SASL if `sasl` says so.
  std::string username;
  std::string password;
  // Oxia's bearer token.
  std::string token;
  // ZooKeeper's ACL for every record that the store creates, implied parents and its own records
  // included, such as "auth::cdrwa,world:anyone:r". With a username or SASL the default is
  // "auth::cdrwa"; without, records are open to all.
  std::string acl;

  // TLS. Naming any of the PEM files turns it on too.
  bool tls = false;
  std::string ca_file;    // default: the system's roots
  std::string cert_file;  // with key_file, for mutual TLS
  std::string key_file;

  // ZooKeeper's SASL mechanism: "DIGEST-MD5", with a username and password, or "GSSAPI", which is
  // Kerberos. Any of the fields below turns Kerberos on too.
  std::string sasl;
  std::string keytab_file;        // default: the tickets that kinit left in the process's cache
  std::string principal;          // default: the first of the keytab, or that of the cache
  std::string service_principal;  // default: "zookeeper/_HOST", with each server's name for _HOST
};

// Which of the records that a client creates take the access list of the record above them, where
// its credentials have a login and no `acl`. An operator's tool inherits, so that what it writes
// under its own login stays open to the service.
enum class InheritAcls {
  kNever,       // all get the default of Credentials::acl
  kOwnRecords,  // those of the library, at and below "/.metastore"
  kAlways,      // all, and in preference to an `acl` in the credentials
};

struct Options {
  Options() = default;

  // The deadline of each call that names none.
  Duration timeout = std::chrono::seconds(30);
  // How long ephemeral records outlive a silent client. The server may grant another length.
  Duration session_timeout = std::chrono::seconds(30);

  // Labels this client for operators, who see it when a migration waits for it.
  std::string name;
  // Refuse writes with kReadOnly. Such a store follows a migration, but is not waited for.
  bool read_only = false;

  // Keyed by endpoint, such as "zk://h1:2181,h2:2181". An entry applies to a URL with the same
  // scheme whose hosts it all lists, so it never reaches a migration's target by accident.
  std::map<std::string, Credentials> credentials;
  // More entries, read again for each session. `credentials` comes first.
  //
  //   [zk://h1:2181,h2:2181]
  //   username = app
  //   password = secret
  std::string credentials_file;

  // Past these, calls fail at once with kOverloaded. They also do while `max_pending_calls`
  // results wait for their callbacks.
  std::size_t max_pending_calls = 100'000;
  std::size_t max_pending_bytes = std::size_t{256} << 20;
  // A watch whose listener falls this far behind gets one kResync in place of further events.
  std::size_t max_pending_events = 100'000;

  // Receives the library's log. By default nothing is logged. If its level is debug when a session
  // opens, it also gets the complaints of ZooKeeper's C client and of gRPC.
  std::shared_ptr<spdlog::logger> logger;
  // Runs listeners and callbacks. By default the store has a thread for them.
  std::shared_ptr<Executor> callbacks;
  // Runs the store itself. By default it has its own.
  std::shared_ptr<EventLoop> loop;
  // Makes each session's backend, in place of the URL's scheme. For tests that inject faults.
  std::function<std::shared_ptr<Backend>(BackendContext)> backend_factory;

  InheritAcls inherit_acls = InheritAcls::kNever;

  // On a store that lacks one of these, Connect and every call fail with kUnsupported. They count
  // as in use from the start, so they block a migration to such a store.
  Capabilities required_capabilities;
};

}  // namespace metastore
