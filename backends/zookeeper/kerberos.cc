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

// One call of For. It has a context of its own, since only one thread at a time may use a context.
class KerberosTickets::Search {
 public:
  explicit Search(KerberosTickets& tickets) : tickets_(tickets), login_(tickets.login_) {}
  absl::StatusOr<GssCredential> Run(const std::string& host, bool ask_kdc);

 private:
  absl::Status LogIn();
  absl::Status OpenCache();
  void Adopt(krb5_ccache cache, decltype(&krb5_cc_close) release);
  absl::Status FetchTicket(const std::string& host, bool ask_kdc);
  absl::Status ReadPrincipal(krb5_keytab keytab, krb5_principal& principal) const;
  absl::Status Failure(krb5_error_code code, Error kind, const std::string& what) const;

  KerberosTickets& tickets_;
  const SaslLogin& login_;
  krb5_context context_ = nullptr;
  std::shared_ptr<void> context_owner_;
  Cache cache_;
};

absl::StatusOr<GssCredential> KerberosTickets::For(const std::string& host, bool ask_kdc) {
  return Search(*this).Run(host, ask_kdc);
}

void KerberosTickets::Forget() { Keep({}); }

KerberosTickets::Cache KerberosTickets::Kept() {
  const std::lock_guard lock(mutex_);
  return kept_;
}

void KerberosTickets::Keep(Cache cache) {
  const std::lock_guard lock(mutex_);
  std::swap(kept_, cache);
}

absl::StatusOr<GssCredential> KerberosTickets::Search::Run(const std::string& host, bool ask_kdc) {
  if (const krb5_error_code code = krb5_init_context(&context_)) {
    return Failure(code, Error::kInvalidArgument, "cannot read krb5.conf");
  }
  context_owner_.reset(context_, krb5_free_context);
  absl::Status status;
  cache_ = tickets_.Kept();
  if (login_.keytab_file.empty()) {
    status = OpenCache();
  } else if (std::time(nullptr) + kSpareSeconds >= cache_.expires) {
    if (!ask_kdc) return GssCredential();
    status = LogIn();
  }
  if (!status.ok()) return status;
  status = FetchTicket(host, ask_kdc);
  if (!status.ok() && !ask_kdc) return GssCredential();
  if (ErrorOf(status) == Error::kUnauthenticated) tickets_.Forget();
  if (!status.ok()) return status;

  OM_uint32 minor = 0;
  gss_cred_id_t credential = GSS_C_NO_CREDENTIAL;
  if (GSS_ERROR(gss_krb5_import_cred(&minor, cache_.handle.get(), nullptr, nullptr, &credential))) {
    return Failure(static_cast<krb5_error_code>(minor), Error::kUnauthenticated,
                   "cannot use its tickets");
  }
  return GssCredential(credential, [cache = cache_.handle](gss_cred_id_t released) {
    OM_uint32 ignored = 0;
    gss_release_cred(&ignored, &released);
  });
}

void KerberosTickets::Search::Adopt(krb5_ccache cache, decltype(&krb5_cc_close) release) {
  cache_ = {};
  if (cache == nullptr) return;
  cache_.handle.reset(cache, [context = context_owner_, release](krb5_ccache released) {
    release(static_cast<krb5_context>(context.get()), released);
  });
}

absl::Status KerberosTickets::Search::LogIn() {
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

  krb5_ccache cache = nullptr;
  code = krb5_cc_new_unique(context_, "MEMORY", nullptr, &cache);
  Adopt(cache, krb5_cc_destroy);
  if (code == 0) code = krb5_get_init_creds_opt_alloc(context_, &options);
  if (code == 0) code = krb5_get_init_creds_opt_set_out_ccache(context_, options, cache);
  if (code == 0) {
    code = krb5_get_init_creds_keytab(context_, &ticket, client, keytab, 0, nullptr, options);
  }
  if (code != 0) return Failure(code, Error::kUnauthenticated, "cannot log in with " + file);
  cache_.expires = static_cast<std::uint32_t>(ticket.times.endtime);
  tickets_.Keep(cache_);
  return absl::OkStatus();
}

absl::Status KerberosTickets::Search::ReadPrincipal(krb5_keytab keytab,
                                                    krb5_principal& principal) const {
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

absl::Status KerberosTickets::Search::OpenCache() {
  krb5_principal client = nullptr;
  krb5_ccache cache = nullptr;
  krb5_error_code code = 0;
  if (login_.principal.empty()) {
    code = krb5_cc_default(context_, &cache);
    if (code == 0) code = krb5_cc_get_principal(context_, cache, &client);
  } else {
    code = krb5_parse_name(context_, login_.principal.c_str(), &client);
    if (code == 0) code = krb5_cc_cache_match(context_, client, &cache);
  }
  // The process's own cache belongs to kinit.
  Adopt(cache, krb5_cc_close);
  krb5_free_principal(context_, client);
  return Failure(code, Error::kUnauthenticated, "has no ticket; run kinit, or give a keytab_file");
}

absl::Status KerberosTickets::Search::FetchTicket(const std::string& host, bool ask_kdc) {
  krb5_creds wanted = {};
  krb5_creds* ticket = nullptr;
  krb5_error_code code = krb5_cc_get_principal(context_, cache_.handle.get(), &wanted.client);
  if (char* name = nullptr; code == 0 && krb5_unparse_name(context_, wanted.client, &name) == 0) {
    tickets_.principal_bytes_ = std::string_view(name).size();
    krb5_free_unparsed_name(context_, name);
  }
  if (code == 0) {
    code = krb5_sname_to_principal(context_, host.c_str(), login_.service.c_str(), KRB5_NT_SRV_HST,
                                   &wanted.server);
  }
  // If a ticket ran out before its use, Cyrus SASL would go to the KDC after all.
  if (!ask_kdc)
    wanted.times.endtime = static_cast<krb5_timestamp>(std::time(nullptr) + kSpareSeconds);
  if (code == 0) {
    code = krb5_get_credentials(context_, ask_kdc ? 0 : KRB5_GC_CACHED, cache_.handle.get(),
                                &wanted, &ticket);
  }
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
absl::Status KerberosTickets::Search::Failure(krb5_error_code code, Error kind,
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
