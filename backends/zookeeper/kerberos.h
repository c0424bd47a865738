#pragma once

#include <absl/status/statusor.h>
#include <gssapi/gssapi.h>
#include <krb5.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <type_traits>

#include "backends/zookeeper/syntax.h"

namespace metastore::internal::zk {

using GssCredential = std::shared_ptr<std::remove_pointer_t<gss_cred_id_t>>;

// The Kerberos tickets of one session. Any thread may use it, and no call waits for another.
//
// With a keytab it keeps them in memory, and gets new ones when a connection needs them and the old
// have run out. Without, it opens the process's cache for each connection, and so finds whatever
// kinit has put there since.
class KerberosTickets {
 public:
  explicit KerberosTickets(SaslLogin login) : login_(std::move(login)) {}

  // A credential that already holds a ticket for the service on `host`. Cyrus SASL could fetch that
  // itself, but would not tell a KDC that is away from one that refuses.
  //   kUnavailable: no KDC answers. kUnauthenticated: it refuses, or there is no ticket to show it.
  //   kInvalidArgument: the keytab or krb5.conf is unusable.
  // It blocks. Without `ask_kdc` it gives null if it has no such ticket at hand.
  absl::StatusOr<GssCredential> For(const std::string& host, bool ask_kdc);

  // Drops the tickets that came from the keytab. The server may have been given new keys.
  void Forget();

  // The length of the name that the last ticket was for.
  std::size_t principal_bytes() const { return principal_bytes_; }

 private:
  class Search;

  // A cache lasts while anything uses it, so dropping one does not disturb a login under way.
  struct Cache {
    std::shared_ptr<std::remove_pointer_t<krb5_ccache>> handle;
    // Of its ticket-granting ticket, if that came from the keytab; otherwise 0.
    std::uint32_t expires = 0;
  };

  Cache Kept();
  void Keep(Cache cache);

  const SaslLogin login_;
  std::mutex mutex_;
  Cache kept_;  // under mutex_
  std::atomic<std::size_t> principal_bytes_ = 0;
};

}  // namespace metastore::internal::zk
