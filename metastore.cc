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
  Promise<Store> promise(core->callbacks());
  Future<Store> future = promise.future();
  // On the loop, so that it completes even if the caller blocks the callback executor for it.
  core->loop()->Post([core, store = std::move(store), promise = std::move(promise)]() mutable {
    core->Ready().OnReady(
        [store = std::move(store), promise = std::move(promise)](absl::Status ready) mutable {
          if (!ready.ok()) store = std::move(ready);
          promise.Set(std::move(store));
        });
  });
  return future;
}

}  // namespace metastore
