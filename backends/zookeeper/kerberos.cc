#include "backends/zookeeper/kerberos.h"

#include <fmt/core.h>
#include <gssapi/gssapi_krb5.h>

#include <absl/cleanup/cleanup.h>

#include <ctime>
#include <utility>

#include "core/text.h"

namespace metastore::internal::zk {
namespace {

// A ticket must outlast the login that it is fetched for.
constexpr std::time_t kSpareSeconds = 10;

}  // namespace

KerberosTickets::~KerberosTickets() {
  Forget();
  if (context_ != nullptr) krb5_free_context(context_);
}

absl::StatusOr<GssCredential> KerberosTickets::For(const std::string& host) {
  if (context_ == nullptr) {
    if (const krb5_error_code code = krb5_init_context(&context_)) {
      return Failure(code, Error::kInvalidArgument, "cannot read krb5.conf");
    }
  }
  absl::Status status;
  if (std::time(nullptr) + kSpareSeconds >= expires_) {
    Forget();
    status = login_.keytab_file.empty() ? OpenCache() : LogIn();
  }
  if (status.ok()) status = FetchTicket(host);
  if (ErrorOf(status) == Error::kUnauthenticated) Forget();
  if (!status.ok()) return status;

  OM_uint32 minor = 0;
  gss_cred_id_t credential = GSS_C_NO_CREDENTIAL;
  if (GSS_ERROR(gss_krb5_import_cred(&minor, cache_, nullptr, nullptr, &credential))) {
    return Failure(static_cast<krb5_error_code>(minor), Error::kUnauthenticated,
                   "cannot use its tickets");
  }
  return GssCredential(credential, [](gss_cred_id_t released) {
    OM_uint32 ignored = 0;
    gss_release_cred(&ignored, &released);
  });
}

void KerberosTickets::Forget() {
  expires_ = 0;
  if (cache_ == nullptr) return;
  // The process's own cache belongs to kinit.
  const auto release = login_.keytab_file.empty() ? krb5_cc_close : krb5_cc_destroy;
  release(context_, std::exchange(cache_, nullptr));
}

absl::Status KerberosTickets::LogIn() {
  krb5_keytab keytab = nullptr;
  krb5_principal client = nullptr;
  krb5_get_init_creds_opt* options = nullptr;
  krb5_creds ticket = {};
  const absl::Cleanup release = [&] {
    krb5_free_cred_contents(context_, &ticket);
    krb5_get_init_creds_opt_free(context_, options);
    krb5_free_principal(context_, client);
    if (keytab != nullptr) krb5_kt_close(context_, keytab);
  };
  const std::string file = "keytab_file " + Quote(login_.keytab_file);
  krb5_error_code code = krb5_kt_resolve(context_, ("FILE:" + login_.keytab_file).c_str(), &keytab);
  if (code != 0) return Failure(code, Error::kInvalidArgument, "cannot read " + file);
  if (absl::Status read = ReadPrincipal(keytab, client); !read.ok()) return read;

  code = krb5_cc_new_unique(context_, "MEMORY", nullptr, &cache_);
  if (code == 0) code = krb5_get_init_creds_opt_alloc(context_, &options);
  if (code == 0) code = krb5_get_init_creds_opt_set_out_ccache(context_, options, cache_);
  if (code == 0) {
    code = krb5_get_init_creds_keytab(context_, &ticket, client, keytab, 0, nullptr, options);
  }
  if (code != 0) return Failure(code, Error::kUnauthenticated, "cannot log in with " + file);
  expires_ = static_cast<std::uint32_t>(ticket.times.endtime);
  return absl::OkStatus();
}

absl::Status KerberosTickets::ReadPrincipal(krb5_keytab keytab, krb5_principal& principal) const {
  krb5_kt_cursor cursor = nullptr;
  krb5_keytab_entry first = {};
  krb5_error_code code = krb5_kt_start_seq_get(context_, keytab, &cursor);
  if (code == 0) {
    code = krb5_kt_next_entry(context_, keytab, &first, &cursor);
    krb5_kt_end_seq_get(context_, keytab, &cursor);
  }
  if (code != 0) {
    return Failure(code, Error::kInvalidArgument,
                   "cannot read keytab_file " + Quote(login_.keytab_file));
  }
  code = login_.principal.empty() ? krb5_copy_principal(context_, first.principal, &principal)
                                  : krb5_parse_name(context_, login_.principal.c_str(), &principal);
  krb5_free_keytab_entry_contents(context_, &first);
  return Failure(code, Error::kInvalidArgument, "cannot read principal " + Quote(login_.principal));
}

absl::Status KerberosTickets::OpenCache() {
  krb5_principal client = nullptr;
  krb5_error_code code = 0;
  if (login_.principal.empty()) {
    code = krb5_cc_default(context_, &cache_);
    if (code == 0) code = krb5_cc_get_principal(context_, cache_, &client);
  } else {
    code = krb5_parse_name(context_, login_.principal.c_str(), &client);
    if (code == 0) code = krb5_cc_cache_match(context_, client, &cache_);
  }
  krb5_free_principal(context_, client);
  return Failure(code, Error::kUnauthenticated, "has no ticket; run kinit, or give a keytab_file");
}

absl::Status KerberosTickets::FetchTicket(const std::string& host) {
  krb5_creds wanted = {};
  krb5_creds* ticket = nullptr;
  krb5_error_code code = krb5_cc_get_principal(context_, cache_, &wanted.client);
  if (char* name = nullptr; code == 0 && krb5_unparse_name(context_, wanted.client, &name) == 0) {
    principal_bytes_ = std::string_view(name).size();
    krb5_free_unparsed_name(context_, name);
  }
  if (code == 0) {
    code = krb5_sname_to_principal(context_, host.c_str(), login_.service.c_str(), KRB5_NT_SRV_HST,
                                   &wanted.server);
  }
  if (code == 0) code = krb5_get_credentials(context_, 0, cache_, &wanted, &ticket);
  const bool expired = code == KRB5KRB_AP_ERR_TKT_EXPIRED;
  absl::Status status =
      Failure(code, Error::kUnauthenticated,
              expired ? "has no valid ticket; run kinit, or give a keytab_file"
                      : fmt::format("cannot get a ticket for the service_principal {}",
                                    Quote(login_.service + '/' + host)));
  krb5_free_creds(context_, ticket);
  krb5_free_cred_contents(context_, &wanted);
  return status;
}

// OK for a `code` of 0.
absl::Status KerberosTickets::Failure(krb5_error_code code, Error kind,
                                      const std::string& what) const {
  if (code == 0) return absl::OkStatus();
  const bool passing = code == KRB5_KDC_UNREACH || code == KRB5_REALM_CANT_RESOLVE ||
                       code == KRB5KDC_ERR_SVC_UNAVAILABLE;
  const char* detail = krb5_get_error_message(context_, code);
  const std::string message = fmt::format("Kerberos {}: {}", what, Printable(detail));
  krb5_free_error_message(context_, detail);
  return MakeError(passing ? Error::kUnavailable : kind, message);
}

}  // namespace metastore::internal::zk
