#pragma once

#include <absl/status/statusor.h>
#include <gssapi/gssapi.h>
#include <krb5.h>

#include <atomic>
#include <memory>
#include <string>
#include <type_traits>

#include "backends/zookeeper/syntax.h"

namespace metastore::internal::zk {

using GssCredential = std::shared_ptr<std::remove_pointer_t<gss_cred_id_t>>;

// The Kerberos tickets of one session. Its calls block, so only the session's Worker may use it.
//
// With a keytab it keeps them in memory, and gets new ones when a connection needs them and the old
// have run out. Without, it opens the process's cache for each connection, and so finds whatever
// kinit has put there since.
class KerberosTickets {
 public:
  explicit KerberosTickets(SaslLogin login) : login_(std::move(login)) {}
  ~KerberosTickets();
  KerberosTickets(const KerberosTickets&) = delete;
  KerberosTickets& operator=(const KerberosTickets&) = delete;

  // A credential that already holds a ticket for the service on `host`. Cyrus SASL could fetch that
  // itself, but would not tell a KDC that is away from one that refuses.
  //   kUnavailable: no KDC answers. kUnauthenticated: it refuses, or there is no ticket to show it.
  //   kInvalidArgument: the keytab or krb5.conf is unusable.
  absl::StatusOr<GssCredential> For(const std::string& host);

  // Drops the tickets that came from the keytab. The server may have been given new keys.
  void Forget();

  // The length of the name that the last ticket was for. Any thread may ask.
  std::size_t principal_bytes() const { return principal_bytes_; }

 private:
  absl::Status LogIn();
  absl::Status OpenCache();
  absl::Status FetchTicket(const std::string& host);
  absl::Status ReadPrincipal(krb5_keytab keytab, krb5_principal& principal) const;
  absl::Status Failure(krb5_error_code code, Error kind, const std::string& what) const;

  const SaslLogin login_;
  krb5_context context_ = nullptr;
  krb5_ccache cache_ = nullptr;
  // Of the ticket-granting ticket in `cache_`, if that came from the keytab; otherwise 0.
  std::uint32_t expires_ = 0;
  std::atomic<std::size_t> principal_bytes_ = 0;
};

}  // namespace metastore::internal::zk
