#include "backends/zookeeper/tls.h"

#include <fmt/core.h>
#include <openssl/err.h>
#include <openssl/sha.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <optional>
#include <system_error>
#include <utility>

#include "core/text.h"

namespace metastore::internal::zk {
namespace {

constexpr std::size_t kMaxPemBytes = 4 << 20;

// The first of this thread's errors, which is the most specific. It clears them.
std::string TakeTlsError() {
  const char* reason = ERR_reason_error_string(ERR_peek_error());
  ERR_clear_error();
  return reason != nullptr ? reason : "no reason given";
}

absl::Status Unusable(std::string_view key, const std::string& path, std::string_view why) {
  ERR_clear_error();
  return MakeError(Error::kInvalidArgument, fmt::format("{} {} {}", key, Quote(path), why));
}

// Appends the hash of the file, if one is named.
absl::Status HashPem(std::string_view key, const std::string& path, std::string& hashes) {
  if (path.empty()) return absl::OkStatus();
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> file(std::fopen(path.c_str(), "rbe"),
                                                             std::fclose);
  std::string bytes;
  std::array<char, 4096> chunk;
  while (file && bytes.size() <= kMaxPemBytes) {
    const std::size_t count = std::fread(chunk.data(), 1, chunk.size(), file.get());
    if (count == 0) break;
    bytes.append(chunk.data(), count);
  }
  if (!file || std::ferror(file.get()) != 0) {
    return Unusable(key, path, "cannot be read: " + std::generic_category().message(errno));
  }
  if (bytes.size() > kMaxPemBytes) return Unusable(key, path, "is larger than 4 MiB");
  if (bytes.find("-----BEGIN ") == std::string::npos) {
    return Unusable(key, path,
                    "is not in PEM form; convert a JKS, PKCS #12 or DER file with keytool or "
                    "openssl, and save text as UTF-8");
  }
  std::array<unsigned char, SHA256_DIGEST_LENGTH> sum = {};
  SHA256(reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size(), sum.data());
  hashes.append(sum.begin(), sum.end());
  return absl::OkStatus();
}

absl::Status UseIdentity(SSL_CTX* context, const TlsFiles& files) {
  // By default OpenSSL would ask for a passphrase on the terminal.
  SSL_CTX_set_default_passwd_cb(context, [](char*, int, int, void*) { return -1; });
  if (SSL_CTX_use_PrivateKey_file(context, files.key_file.c_str(), SSL_FILETYPE_PEM) != 1) {
    return Unusable("key_file", files.key_file, "holds no private key, or one with a passphrase");
  }
  if (SSL_CTX_use_certificate_chain_file(context, files.cert_file.c_str()) != 1) {
    return Unusable("cert_file", files.cert_file, "holds no usable certificate: " + TakeTlsError());
  }
  if (SSL_CTX_check_private_key(context) != 1) {
    return Unusable("key_file", files.key_file, "is not the key of cert_file");
  }
  return absl::OkStatus();
}

absl::StatusOr<TlsContext> MakeTlsContext(const TlsFiles& files) {
  const TlsContext context(SSL_CTX_new(TLS_client_method()), SSL_CTX_free);
  if (!context) return MakeError(Error::kUnavailable, "cannot set up TLS: " + TakeTlsError());
  SSL_CTX* settings = context.get();
  if (SSL_CTX_get_min_proto_version(settings) < TLS1_2_VERSION) {
    SSL_CTX_set_min_proto_version(settings, TLS1_2_VERSION);
  }
  SSL_CTX_set_options(settings, SSL_OP_NO_RENEGOTIATION);
  SSL_CTX_set_verify(settings, SSL_VERIFY_PEER, nullptr);
  // As in a Java trust store, any certificate of ca_file is trusted, be it a root or not.
  X509_VERIFY_PARAM_set_flags(SSL_CTX_get0_param(settings), X509_V_FLAG_PARTIAL_CHAIN);
  if (files.system_roots) SSL_CTX_set_default_verify_paths(settings);
  if (!files.ca_file.empty() &&
      SSL_CTX_load_verify_locations(settings, files.ca_file.c_str(), nullptr) != 1) {
    return Unusable("ca_file", files.ca_file, "holds no usable certificate: " + TakeTlsError());
  }
  if (files.cert_file.empty()) return context;
  if (absl::Status used = UseIdentity(settings, files); !used.ok()) return used;
  return context;
}

// At most the length of `subject` by RFC 2253. Java writes all but a few attributes as a numeric
// identifier and hexadecimal, which is never over twice their encoding.
std::size_t SpelledBytes(const X509_NAME* subject) {
  constexpr std::array kPlain = {NID_commonName,       NID_countryName,
                                 NID_localityName,     NID_stateOrProvinceName,
                                 NID_organizationName, NID_organizationalUnitName,
                                 NID_domainComponent,  NID_userId};
  for (int i = 0; i < X509_NAME_entry_count(subject); ++i) {
    const int kind = OBJ_obj2nid(X509_NAME_ENTRY_get_object(X509_NAME_get_entry(subject, i)));
    if (std::ranges::count(kPlain, kind) == 0) {
      return 2 * static_cast<std::size_t>(std::max(i2d_X509_NAME(subject, nullptr), 0));
    }
  }
  const std::unique_ptr<BIO, int (*)(BIO*)> sink(BIO_new(BIO_s_null()), BIO_free);
  return static_cast<std::size_t>(
      std::max(X509_NAME_print_ex(sink.get(), subject, 0, XN_FLAG_RFC2253), 0));
}

bool ExpectHost(SSL* ssl, const std::string& host) {
  X509_VERIFY_PARAM* checks = SSL_get0_param(ssl);
  if (X509_VERIFY_PARAM_set1_ip_asc(checks, host.c_str()) == 1) return true;
  X509_VERIFY_PARAM_set_hostflags(checks, X509_CHECK_FLAG_NO_PARTIAL_WILDCARDS);
  // An empty name would turn the check off.
  return !host.empty() && X509_VERIFY_PARAM_set1_host(checks, host.data(), host.size()) == 1 &&
         SSL_set_tlsext_host_name(ssl, host.c_str()) == 1;
}

std::string Distrust(long verdict, const std::string& host) {
  if (verdict == X509_V_ERR_HOSTNAME_MISMATCH || verdict == X509_V_ERR_IP_ADDRESS_MISMATCH) {
    return fmt::format("has a TLS certificate that is not for {}; use a name that it lists",
                       Quote(host));
  }
  const bool dates =
      verdict == X509_V_ERR_CERT_HAS_EXPIRED || verdict == X509_V_ERR_CERT_NOT_YET_VALID;
  return fmt::format("has a TLS certificate that is not trusted: {}; check {}",
                     X509_verify_cert_error_string(verdict),
                     dates ? "its dates and this host's clock" : "ca_file");
}

// Java's servers give one alert for all that can be wrong with a certificate.
std::string RefusalOfCertificate(const X509* own) {
  if (own == nullptr) return "demands a TLS certificate; give cert_file and key_file";
  const std::string refusal = "refuses the TLS certificate of cert_file";
  if (X509_cmp_current_time(X509_get0_notAfter(own)) < 0) return refusal + ", which has expired";
  if (X509_cmp_current_time(X509_get0_notBefore(own)) > 0) {
    return refusal + ", which is not valid yet";
  }
  return refusal +
         "; the server must trust its issuer, and the file must have any intermediate "
         "certificates after it";
}

// What the server means by an alert, if it is a refusal that another try would meet again.
std::optional<std::string> RefusalOf(int alert, SSL* ssl) {
  const X509* own = SSL_get_certificate(ssl);
  // Some servers answer a missing certificate with the most general alert. A server names its
  // signature algorithms only when it asks for a certificate.
  const bool asked = SSL_get_sigalgs(ssl, -1, nullptr, nullptr, nullptr, nullptr, nullptr) > 0;
  if (alert == SSL_AD_HANDSHAKE_FAILURE && asked) return RefusalOfCertificate(own);
  switch (alert) {
    case SSL_AD_BAD_CERTIFICATE:
    case SSL_AD_UNSUPPORTED_CERTIFICATE:
    case SSL_AD_CERTIFICATE_REVOKED:
    case SSL_AD_CERTIFICATE_EXPIRED:
    case SSL_AD_CERTIFICATE_UNKNOWN:
    case SSL_AD_CERTIFICATE_REQUIRED:
    case SSL_AD_UNKNOWN_CA:
    case SSL_AD_ACCESS_DENIED:
      return RefusalOfCertificate(own);
    case SSL_AD_HANDSHAKE_FAILURE:
    case SSL_AD_PROTOCOL_VERSION:
    case SSL_AD_INSUFFICIENT_SECURITY:
      return "refuses the TLS handshake; it must have a key, and allow TLS 1.2 or later with a "
             "cipher that OpenSSL has";
    default:
      return std::nullopt;
  }
}

}  // namespace

absl::StatusOr<TlsContext> Certificates::Load() {
  const absl::Status status = Reload();
  if (status.ok()) return context_;
  if (!context_) return status;
  log_.Warn(MessageOf(status) + "; going on with the earlier certificates");
  return context_;
}

absl::Status Certificates::Reload() {
  // Otherwise `exit` frees OpenSSL's state while other threads still use or close connections.
  OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr);
  std::string hashes;
  absl::Status read = HashPem("ca_file", files_.ca_file, hashes);
  read.Update(HashPem("cert_file", files_.cert_file, hashes));
  read.Update(HashPem("key_file", files_.key_file, hashes));
  if (!read.ok() || (context_ && hashes == loaded_)) return read;
  absl::StatusOr<TlsContext> context = MakeTlsContext(files_);
  if (!context.ok()) return context.status();
  context_ = *std::move(context);
  loaded_ = std::move(hashes);
  const X509* own = SSL_CTX_get0_certificate(context_.get());
  if (own != nullptr) subject_bytes_ = SpelledBytes(X509_get_subject_name(own));
  return absl::OkStatus();
}

TlsConnection::TlsConnection(ssl_st* ssl, std::string host)
    : ssl_(ssl, SSL_free), host_(std::move(host)) {}

absl::StatusOr<TlsConnection> TlsConnection::Start(const TlsContext& context, std::string host,
                                                   std::string& records) {
  // A certificate has neither an IPv6 address's zone nor the dot that ends a full name.
  host = host.substr(0, host.find('%'));
  if (host.ends_with('.')) host.pop_back();
  TlsConnection connection(SSL_new(context.get()), std::move(host));
  SSL* ssl = connection.ssl_.get();
  if (ssl != nullptr) SSL_set_bio(ssl, BIO_new(BIO_s_mem()), BIO_new(BIO_s_mem()));
  if (ssl == nullptr || SSL_get_rbio(ssl) == nullptr || SSL_get_wbio(ssl) == nullptr ||
      !ExpectHost(ssl, connection.host_)) {
    return MakeError(Error::kUnavailable, "cannot be asked for TLS: " + TakeTlsError());
  }
  ERR_clear_error();
  if (absl::Status sent = connection.Conclude(SSL_connect(ssl), records); !sent.ok()) return sent;
  return connection;
}

bool TlsConnection::established() const { return SSL_is_init_finished(ssl_.get()) == 1; }

bool TlsConnection::finished() const {
  return (SSL_get_shutdown(ssl_.get()) & SSL_RECEIVED_SHUTDOWN) != 0;
}

absl::Status TlsConnection::Decrypt(std::string_view received, std::string& text,
                                    std::string& records) {
  ERR_clear_error();
  BIO_write(SSL_get_rbio(ssl_.get()), received.data(), static_cast<int>(received.size()));
  std::array<char, SSL3_RT_MAX_PLAIN_LENGTH> chunk;
  while (true) {
    const int count = SSL_read(ssl_.get(), chunk.data(), static_cast<int>(chunk.size()));
    if (count <= 0) return Conclude(count, records);
    text.append(chunk.data(), static_cast<std::size_t>(count));
  }
}

absl::Status TlsConnection::Encrypt(std::string_view text, std::string& records) {
  if (text.empty()) return absl::OkStatus();
  ERR_clear_error();
  // Memory takes all that it is given, so a write is never left to be repeated.
  const int count = SSL_write(ssl_.get(), text.data(), static_cast<int>(text.size()));
  absl::Status status = Conclude(count, records);
  if (!status.ok() || count > 0) return status;
  return MakeError(Error::kUnavailable, "broke off TLS");
}

absl::Status TlsConnection::Conclude(int result, std::string& records) const {
  SSL* ssl = ssl_.get();
  const int outcome = SSL_get_error(ssl, result);
  if (const std::size_t size = BIO_ctrl_pending(SSL_get_wbio(ssl)); size > 0) {
    records.resize(records.size() + size);
    BIO_read(SSL_get_wbio(ssl), &records[records.size() - size], static_cast<int>(size));
  }
  if (outcome == SSL_ERROR_NONE || outcome == SSL_ERROR_WANT_READ ||
      outcome == SSL_ERROR_ZERO_RETURN) {
    return absl::OkStatus();
  }

  const int alert = ERR_GET_REASON(ERR_peek_error()) - SSL_AD_REASON_OFFSET;
  const std::string reason = TakeTlsError();
  if (const long verdict = SSL_get_verify_result(ssl); verdict != X509_V_OK) {
    return MakeError(Error::kUnauthenticated, Distrust(verdict, host_));
  }
  if (const auto refusal = RefusalOf(alert, ssl)) {
    return MakeError(Error::kUnauthenticated, fmt::format("{} ({})", *refusal, reason));
  }
  return MakeError(Error::kUnavailable, "broke off TLS: " + reason);
}

}  // namespace metastore::internal::zk
