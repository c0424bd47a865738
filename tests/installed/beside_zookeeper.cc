// A program that also uses ZooKeeper's multi-threaded client. Each prints what the other wrote.
//   beside_zookeeper HOST:PORT PATH
#define THREADED
#include <metastore/store.h>
#include <zookeeper/zookeeper.h>

#include <future>
#include <iostream>
#include <string>

int main(int, char** argv) {
  const std::string hosts = argv[1];
  const std::string path = argv[2];

  // Only a client with threads of its own ever calls this.
  std::promise<void> connected;
  const watcher_fn on_event = [](zhandle_t* handle, int, int state, const char*, void* context) {
    if (state != ZOO_CONNECTED_STATE) return;
    zoo_set_watcher(handle, nullptr);
    static_cast<std::promise<void>*>(context)->set_value();
  };
  zhandle_t* const client = zookeeper_init(hosts.c_str(), on_event, 30'000, nullptr, &connected, 0);
  connected.get_future().wait();
  const metastore::Store store = metastore::Connect("zk://" + hosts).Get().value();

  if (zoo_create(client, path.c_str(), "theirs", 6, &ZOO_OPEN_ACL_UNSAFE, 0, nullptr, 0) != ZOK) {
    return 1;
  }
  std::cout << store.Get(path).Get().value().value().value << '\n';

  store.Put(path, "ours").Get().value();
  char value[16];
  int size = sizeof value;
  if (zoo_get(client, path.c_str(), 0, value, &size, nullptr) != ZOK) return 1;
  std::cout << std::string(value, size) << '\n';
  return zookeeper_close(client);
}
