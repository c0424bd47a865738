#pragma once

#include <metastore/backend.h>

#include <deque>
#include <string>
#include <vector>

#include "backends/zookeeper/acl_check.h"
#include "backends/zookeeper/reader.h"
#include "backends/zookeeper/session.h"

namespace metastore::internal::zk {

// One call of Backend::Scan. It goes depth first, so that few paths wait, and reads the next page
// while the handler works on the last.
class Scanner {
 public:
  Scanner(EventLoop& loop, const Chroot& chroot, ZooKeeperSession& session, Reader& reader,
          ScanOptions options)
      : loop_(loop),
        chroot_(chroot),
        session_(session),
        reader_(reader),
        options_(options),
        acls_(loop, session) {}

  Future<void> Run(std::string root, PageHandler handler);

 private:
  // What reading some paths has found.
  struct Findings {
    std::vector<Entry> entries;
    std::vector<std::string> below;
  };

  struct Visiting {
    std::vector<std::string> paths;
    Future<Findings> findings;
  };

  bool Enters(std::string_view path) const;
  void StartVisits();
  Future<std::vector<Entry>> NextPage();
  Future<Findings> Visit(std::vector<std::string> paths);
  Future<void> ListChildren(std::vector<std::string> parents, Findings& findings);
  Future<void> MarkRestricted(std::vector<Entry>& entries);

  EventLoop& loop_;
  const Chroot& chroot_;
  ZooKeeperSession& session_;
  Reader& reader_;
  const ScanOptions options_;
  AclCheck acls_;

  // The server's paths.
  std::vector<std::string> unvisited_;
  std::deque<Visiting> visits_;
  bool caught_up_ = false;
};

}  // namespace metastore::internal::zk
