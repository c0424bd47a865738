// Settings that change while a service runs: overrides, kept in one record, over base values.
//
//   ConfigOptions options;
//   options.base = {{"flush_ms", "100"}};
//   auto config = DynamicConfig::Open(store, "/config", options).Get();
//   config->Set("flush_ms", "250").Get();   // on any node
//   config->Get("flush_ms");                // "250", soon on every node
#pragma once

#include <metastore/store.h>

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace metastore {

using Settings = std::map<std::string, std::string, std::less<>>;

struct ConfigOptions {
  ConfigOptions() = default;

  // What applies where there is no override. It is never stored.
  Settings base;
  // By key. An error or exception refuses the override. A validator runs on whichever thread next
  // uses the configuration, and must not use the configuration itself.
  std::map<std::string, std::function<absl::Status(std::string_view value)>, std::less<>>
      validators;
};

// The settings in force at one moment.
struct ConfigSnapshot {
  ConfigSnapshot() = default;

  Settings values;     // the base values, with the overrides on top
  Settings overrides;  // those that were accepted
  // The document's count of changes; 0 if there is no document.
  std::uint64_t generation = 0;
  // Why the stored document is not wholly in force: kCorrupt if it cannot be read or its generation
  // has gone down, and kInvalidArgument if a validator refused a value. The last good values stay
  // until a repair.
  absl::Status problem;
};

// A handle that follows one document, and never goes back to an older state of it. Thread-safe.
// Copies share their state, and keep the store open. Calls can fail as Store's do.
class DynamicConfig {
 public:
  // Reads the document at `path`, which need not exist, and follows it from then on.
  //   kCorrupt: it cannot be read, and there are no last good values to fall back on.
  static Future<DynamicConfig> Open(const Store& store, std::string_view path,
                                    const ConfigOptions& options = ConfigOptions());

  // These answer from memory, during an outage too.
  std::optional<std::string> Get(std::string_view key) const;
  std::shared_ptr<const ConfigSnapshot> Snapshot() const;

  // Overrides one key, and leaves concurrent changes to others intact. Once it completes, this
  // handle shows the change or a later one. Keys and values are UTF-8, and a key is not empty.
  //   kInvalidArgument: the validator refused, or there would be more than 5,000 overrides or
  //                     kMaxValueBytes of them.
  //   kCorrupt:         the stored document cannot be read; rewrite or delete its record.
  Future<void> Set(std::string_view key, std::string_view value) const;

  // Removes an override, if there is one, so that the base value returns. Fails as Set does.
  Future<void> Unset(std::string_view key) const;

  // Catches up with every change that any client had completed before the call. Wait for it when
  // promoted, before acting as leader: a notification may still be on its way.
  //   kCorrupt: the stored document cannot be read.
  Future<void> Refresh() const;

  // Calls `listener` on the callback executor: first with the present settings, and then whenever
  // they or their `problem` change. `changed` names the keys whose values differ from those of the
  // call before. Quick changes may be reported as one.
  using Listener =
      std::function<void(const ConfigSnapshot& now, const std::vector<std::string>& changed)>;
  Subscription OnChange(Listener listener) const;

 private:
  struct Owner;
  explicit DynamicConfig(std::shared_ptr<Owner> owner) : owner_(std::move(owner)) {}

  std::shared_ptr<Owner> owner_;
};

}  // namespace metastore
