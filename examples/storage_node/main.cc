// Runs one storage node until its input ends. Each line "SHARD VALUE" is a write, and an empty line
// shows what the node owns.
//   storage_node URL NAME     such as: storage_node oxia://localhost:6648 node-1
#include <chrono>
#include <iostream>
#include <sstream>
#include <string>

#include "storage_node.h"

namespace {

int Fail(const absl::Status& error) {
  std::cerr << "storage_node: " << error.message() << '\n';
  return 1;
}

void Answer(const storage::Node& node, const std::string& line) {
  std::istringstream words(line);
  std::string shard;
  std::string value;
  if (words >> shard) {
    std::getline(words >> std::ws, value);
    const absl::Status written = node.Write(shard, value);
    std::cout << (written.ok() ? "written" : metastore::MessageOf(written)) << '\n';
    return;
  }
  std::cout << (node.IsController() ? "controller" : "standby") << ", shards:";
  for (const std::string& owned : node.Shards()) std::cout << ' ' << owned;
  std::cout << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: storage_node URL NAME\n";
    return 2;
  }
  metastore::Options options;
  options.name = argv[2];
  options.required_capabilities = {metastore::Capability::kGuardedWrites};
  // The shards of a node that dies have no owner for this long.
  options.session_timeout = std::chrono::seconds(6);
  const auto store = metastore::Connect(argv[1], options).Get();
  if (!store.ok()) return Fail(store.status());
  const auto node = storage::Node::Start(*store, argv[2]);
  if (!node.ok()) return Fail(node.status());
  for (std::string line; std::getline(std::cin, line);) Answer(**node, line);
}
