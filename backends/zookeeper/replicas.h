// Finds znodes on which the servers of an ensemble disagree for good.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "backends/zookeeper/channel.h"

namespace metastore::internal::zk {

struct Disagreement {
  std::string path;
  // What each server has there.
  std::vector<Node> nodes;
};

// Reads the tree at the server's path `root` through each of `servers`, and stops once it has found
// `most`. Clients may be writing meanwhile: a znode that keeps changing is passed over.
Future<std::vector<Disagreement>> CompareReplicas(std::vector<std::shared_ptr<Channel>> servers,
                                                  std::string root, std::size_t most);

}  // namespace metastore::internal::zk
