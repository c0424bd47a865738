#include "backends/zookeeper/client_log.h"

#include <zookeeper/zookeeper.h>

#include <atomic>
#include <cerrno>
#include <string>

namespace metastore::internal::zk {
namespace {

ForkSafeMutex client_log_mutex;
std::atomic<bool> client_log_on = false;
thread_local const Log* client_log = nullptr;

}  // namespace

ClientLogScope::ClientLogScope(const Log& log) : turn_(client_log_mutex, std::defer_lock) {
  if (client_log_on) turn_.lock();
  client_log = &log;
}

ClientLogScope::~ClientLogScope() { client_log = nullptr; }

void ClientLogScope::Prepare(const Log& log) {
  const std::lock_guard lock(client_log_mutex);
  if (log.debugging()) client_log_on = true;
  zoo_set_debug_level(client_log_on ? ZOO_LOG_LEVEL_WARN : ZooLogLevel{});
}

void ClientLogScope::OnLine(const char* line) {
  // The client reports the cause of a failure in errno, after it has logged it.
  const int cause = errno;
  if (client_log != nullptr) client_log->Debug(std::string("ZooKeeper's client: ") + line);
  errno = cause;
}

}  // namespace metastore::internal::zk
