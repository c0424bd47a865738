#pragma once

#include <metastore/backend.h>

#include <string>
#include <vector>

#include "backends/zookeeper/reader.h"
#include "backends/zookeeper/session.h"

namespace metastore::internal::zk {

// One call of Backend::Scan. It goes depth first, so that few paths wait, and reads the next page
// while the handler works on the last.
class Scanner {
 public:
  Scanner(EventLoop& loop, const Chroot& chroot, ZooKeeperSession& session, Reader& reader,
          ScanOptions options)
      : loop_(loop), chroot_(chroot), session_(session), reader_(reader), options_(options) {}

  Future<void> Run(std::string root, PageHandler handler);

 private:
  // What reading some paths has found.
  struct Findings {
    std::vector<Entry> entries;
    std::vector<std::string> below;
  };

  bool Enters(std::string_view path) const;
  Future<std::vector<Entry>> NextPage();
  Future<Findings> Visit(std::vector<std::string> paths);
  Future<void> ListChildren(std::vector<std::string> parents, Findings& findings);
  Future<void> MarkRestricted(std::vector<Entry>& entries);

  EventLoop& loop_;
  const Chroot& chroot_;
  ZooKeeperSession& session_;
  Reader& reader_;
  const ScanOptions options_;

  // The server's paths.
  std::vector<std::string> unvisited_;
  bool caught_up_ = false;
};

// For each of the server's `paths`: whether it exists, with an access list that is not open to all.
Future<std::vector<bool>> AreRestricted(ZooKeeperSession& session, std::vector<std::string> paths);

}  // namespace metastore::internal::zk
