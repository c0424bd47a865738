#include "backends/zookeeper/endpoint.h"

#include <utility>

namespace metastore::internal::zk {

absl::StatusOr<Security> Security::Make(const Access& access,
                                        const std::shared_ptr<EventLoop>& loop, const Log& log) {
  Security security;
  if (access.tls) security.certificates = std::make_shared<Certificates>(*access.tls, log);
  if (access.sasl) {
    auto identity = MakeSaslIdentity(*access.sasl);
    if (!identity.ok()) return identity.status();
    security.identity = *std::move(identity);
    security.kdc_worker = std::make_shared<Worker>(loop);
  }
  if (security.any()) security.worker = std::make_shared<Worker>(loop);
  return security;
}

std::size_t Security::IdentityBytes() const {
  // An entry has its permissions, two lengths, and "sasl" or "x509".
  const auto entry = [](std::size_t name) { return name == 0 ? 0 : 16 + name; };
  return entry(certificates ? certificates->subject_bytes() : 0) +
         entry(identity ? identity->name_bytes() : 0);
}

}  // namespace metastore::internal::zk
