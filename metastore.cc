// The one file that knows both the backends and migration.
#include <metastore/store.h>

#include "backends/schemes.h"
#include "core/registry.h"
#include "core/store_core.h"
#include "migration/client/dual_store.h"

namespace metastore {

std::vector<Scheme> internal::BuiltinSchemes() {
  std::vector<Scheme> schemes;
#ifdef METASTORE_WITH_ZOOKEEPER
  schemes.push_back(ZooKeeperScheme());
#endif
#ifdef METASTORE_WITH_OXIA
  schemes.push_back(OxiaScheme());
#endif
#ifdef METASTORE_WITH_ETCD
  schemes.push_back(EtcdScheme());
#endif
#ifdef METASTORE_WITH_ROCKSDB
  schemes.push_back(RocksDbScheme());
#endif
  schemes.push_back(MemoryScheme());
  return schemes;
}

absl::StatusOr<Store> Open(std::string_view url, const Options& options) {
  return internal::OpenDualStore(url, options);
}

Future<Store> Connect(std::string_view url, const Options& options) {
  absl::StatusOr<Store> store = Open(url, options);
  if (!store.ok()) return Future<Store>::Ready(store.status());
  const std::shared_ptr<internal::StoreCore> core = internal::StoreAccess::CoreOf(*store);
  // On the loop, so that it completes even if the caller blocks the callback executor for it.
  return core->RunAlways([core, store = *std::move(store)]() mutable {
    return internal::After(core->Ready(), std::move(store));
  });
}

}  // namespace metastore
