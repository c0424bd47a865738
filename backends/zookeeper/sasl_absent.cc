// For a build without Cyrus SASL and MIT Kerberos.
#include "backends/zookeeper/sasl.h"

namespace metastore::internal::zk {

absl::StatusOr<std::shared_ptr<SaslIdentity>> MakeSaslIdentity(const SaslLogin& /*login*/) {
  return MakeError(Error::kUnsupported,
                   "this build has no SASL; install libsasl2-dev and libkrb5-dev, and build again");
}

}  // namespace metastore::internal::zk
