#include "backends/grpc/library_use.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>
#include <openssl/crypto.h>

#include <algorithm>
#include <memory>
#include <mutex>
#include <thread>

#include "core/fork.h"
#include "core/resources.h"

namespace metastore::internal::rpc {
namespace {

constexpr int kLibraryDescriptors = 8;

// gRPC 1.51 has a pool with a thread for each core, and a few more for timers and lookups.
int LibraryThreads() {
  return std::clamp(static_cast<int>(std::thread::hardware_concurrency()), 2, 32) + 6;
}

}  // namespace

absl::Status UseLibrary() {
  static const ProcessBound first_use;
  if (first_use.inherited()) {
    return MakeError(Error::kUnsupported,
                     "gRPC was in use before fork(), and cannot run in the child; fork before "
                     "opening a store, or exec");
  }
  // gRPC starts its pool with the first channel, and ends it with the last. If a thread of the pool
  // could not start, that ending waits for ever. So one channel is kept, and the pool neither ends
  // nor starts again during a shortage. The channel makes no call, so it never connects.
  static std::mutex mutex;
  static const std::shared_ptr<grpc::Channel>* kept = nullptr;
  const std::lock_guard lock(mutex);
  if (kept != nullptr) return absl::OkStatus();
  absl::Status spare = CheckSpare(kLibraryDescriptors, LibraryThreads());
  if (!spare.ok()) return spare;
  // Otherwise `exit` frees OpenSSL's state while other threads still use or close connections.
  OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr);
  grpc::ChannelArguments settings;
  settings.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  kept = new std::shared_ptr(
      grpc::CreateCustomChannel("dns:///localhost", grpc::InsecureChannelCredentials(), settings));
  return absl::OkStatus();
}

}  // namespace metastore::internal::rpc
