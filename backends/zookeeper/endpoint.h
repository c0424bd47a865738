// Where a connection goes, and what protects it.
#pragma once

#include <metastore/url.h>

#include <memory>
#include <optional>
#include <string>

#include "backends/zookeeper/sasl.h"
#include "backends/zookeeper/syntax.h"
#include "backends/zookeeper/tls.h"
#include "backends/zookeeper/worker.h"

namespace metastore::internal::zk {

// What the connections of one session share for TLS and SASL.
struct Security {
  // It reads no file, and does not block. kUnsupported: this build has no SASL.
  static absl::StatusOr<Security> Make(const Access& access, const std::shared_ptr<EventLoop>& loop,
                                       const Log& log);

  bool any() const { return certificates || identity; }
  // For Access::identity_bytes.
  std::size_t IdentityBytes() const;

  std::shared_ptr<Worker> worker;              // null if there is neither
  std::shared_ptr<Certificates> certificates;  // null without TLS
  std::shared_ptr<SaslIdentity> identity;      // null without SASL
  // For the jobs that may ask a KDC, so that no other waits for one. Null without SASL.
  std::shared_ptr<Worker> kdc_worker;
};

struct Endpoint {
  HostPort address;  // numeric
  // The host as the URL or the ensemble names it. Its certificate and principal must have this
  // name.
  std::string name;
  std::string digest;  // as in Access
  Security security;
  std::string extra_digest = "";
};

}  // namespace metastore::internal::zk
