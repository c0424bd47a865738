// Unique ids, reserved from one record in blocks:
//
//   auto ledgers = Counter::Open(store, "/ids/ledgers").Get();
//   auto id = ledgers->Next().Get();
#pragma once

#include <metastore/store.h>

#include <cstdint>
#include <memory>
#include <string_view>
#include <type_traits>
#include <utility>

namespace metastore {

struct CounterOptions {
  // How many ids one write reserves, from 1 to 1,000,000,000. With 1, ids rise across all clients.
  std::int64_t block_size = 1000;
};
static_assert(std::is_trivially_copyable_v<CounterOptions>);

// Thread-safe. Copies share their block, and keep the store open. Calls can fail as Store's do,
// and with kCorrupt if the record cannot be read.
class Counter {
 public:
  // Checks the record at `path`, which need not exist, and reserves nothing yet.
  static Future<Counter> Open(const Store& store, std::string_view path,
                              CounterOptions options = {});

  // A positive id that no client has had or will have, and larger than those of earlier calls on
  // this handle. There are gaps. What is left of a block is handed out during an outage too.
  //   kCorrupt:    the record or the whole store was deleted or set back, so its ids could repeat.
  //   kOverloaded: all 63-bit ids are used up.
  Future<std::int64_t> Next() const;

 private:
  struct Owner;
  explicit Counter(std::shared_ptr<Owner> owner) : owner_(std::move(owner)) {}

  std::shared_ptr<Owner> owner_;
};

}  // namespace metastore
