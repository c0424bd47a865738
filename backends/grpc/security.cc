#include "backends/grpc/security.h"

#include <fmt/core.h>
#include <metastore/error.h>

#include <cerrno>
#include <fstream>
#include <system_error>

#include "core/credentials.h"
#include "core/text.h"

namespace metastore::internal::rpc {
namespace {

constexpr std::size_t kMaxPemBytes = 4 << 20;

// Leaves `pem` empty if no file is named.
absl::Status ReadPem(std::string_view field, const std::string& path, std::string_view marker,
                     std::string& pem) {
  if (path.empty()) return absl::OkStatus();
  std::ifstream file(path, std::ios::binary);
  if (!file) {
    return MakeError(Error::kInvalidArgument,
                     fmt::format("cannot read {} {}: {}", field, Quote(path),
                                 std::generic_category().message(errno)));
  }
  pem.resize(kMaxPemBytes);
  file.read(pem.data(), static_cast<std::streamsize>(pem.size()));
  pem.resize(static_cast<std::size_t>(file.gcount()));
  if (pem.find(fmt::format("{}-----", marker)) == std::string::npos) {
    return MakeError(Error::kInvalidArgument, fmt::format("{} {} holds no {} in PEM form", field,
                                                          Quote(path), ToLower(marker)));
  }
  return absl::OkStatus();
}

}  // namespace

bool AsksForTls(const Credentials& given) {
  return given.tls || !given.ca_file.empty() || !given.cert_file.empty();
}

absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> Security(const Credentials& given) {
  if (AsksForSasl(given)) {
    return MakeError(Error::kInvalidArgument, "only ZooKeeper takes SASL or Kerberos credentials");
  }
  if (given.cert_file.empty() != given.key_file.empty()) {
    return MakeError(Error::kInvalidArgument, "mutual TLS needs both cert_file and key_file");
  }
  if (!AsksForTls(given)) return grpc::InsecureChannelCredentials();
  grpc::SslCredentialsOptions pems;
  absl::Status read = ReadPem("ca_file", given.ca_file, "CERTIFICATE", pems.pem_root_certs);
  read.Update(ReadPem("cert_file", given.cert_file, "CERTIFICATE", pems.pem_cert_chain));
  read.Update(ReadPem("key_file", given.key_file, "PRIVATE KEY", pems.pem_private_key));
  if (!read.ok()) return read;
  return grpc::SslCredentials(pems);
}

}  // namespace metastore::internal::rpc
