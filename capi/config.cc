// Dynamic configuration.
#include <algorithm>

#include "capi/receiver.h"
#include "core/text.h"

using namespace metastore;
using namespace metastore::capi;

namespace {

std::string_view Key(const char* key) { return Text(key, "the key"); }

void FillSnapshot(Outcome& outcome, const ConfigSnapshot& now, std::vector<std::string> changed) {
  std::ranges::sort(changed);
  std::vector<Outcome::Item> items;
  for (const auto& [key, value] : now.values) {
    Outcome::Item& item = items.emplace_back(Outcome::Item{key, value});
    if (now.overrides.contains(key)) item.flags |= METASTORE_ITEM_OVERRIDDEN;
    if (std::ranges::binary_search(changed, key)) item.flags |= METASTORE_ITEM_CHANGED;
  }
  for (const std::string& key : changed) {
    if (now.values.contains(key)) continue;
    items.push_back({key, "", {}, METASTORE_ITEM_CHANGED | METASTORE_ITEM_REMOVED});
  }
  outcome.SetItems(std::move(items));
  outcome.generation = now.generation;
  outcome.SetMessage(MessageOf(now.problem));
}

}  // namespace

metastore_result_t* metastore_config_open(metastore_store_t* store, const char* path,
                                          const metastore_setting_t* base, size_t base_count,
                                          const metastore_receiver_t* then) {
  const auto start = [&](metastore_store& open) {
    if (base_count != 0 && !base) Refuse("the base values are NULL, and their count is not 0");
    ConfigOptions options;
    for (size_t i = 0; i < base_count; ++i) {
      options.base[std::string(Key(base[i].key))] = Text(base[i].value, "a base value");
    }
    return DynamicConfig::Open(open.store, Path(path), options);
  };
  return Call(store, then, start,
              [origin = OriginOf(store)](Outcome& outcome, DynamicConfig config) {
                outcome.config = new metastore_config{origin, std::move(config)};
              });
}

metastore_result_t* metastore_config_get(const metastore_config_t* config, const char* key) {
  const auto fill = [&](Outcome& outcome) {
    std::optional<std::string> value = Opened(config).config.Get(Key(key));
    if (value) return outcome.SetValue(*std::move(value));
    outcome.SetError(MakeError(Error::kNotFound, "there is no setting " + internal::Quote(key)));
  };
  return Answer(fill).release();
}

metastore_result_t* metastore_config_snapshot(const metastore_config_t* config) {
  const auto fill = [&](Outcome& outcome) {
    FillSnapshot(outcome, *Opened(config).config.Snapshot(), {});
  };
  return Answer(fill).release();
}

metastore_result_t* metastore_config_on_change(metastore_config_t* config,
                                               const metastore_receiver_t* listener) {
  return Listen(config, listener, [](metastore_config& open, const Listener& to) {
    return open.config.OnChange(
        [to](const ConfigSnapshot& now, const std::vector<std::string>& changed) {
          auto event = std::make_unique<Outcome>();
          FillSnapshot(*event, now, changed);
          to.Send(std::move(event));
        });
  });
}

metastore_result_t* metastore_config_set(metastore_config_t* config, const char* key,
                                         const char* value, const metastore_receiver_t* then) {
  return Call(config, then, [&](metastore_config& open) {
    return open.config.Set(Key(key), Text(value, "the value"));
  });
}

metastore_result_t* metastore_config_unset(metastore_config_t* config, const char* key,
                                           const metastore_receiver_t* then) {
  return Call(config, then, [&](metastore_config& open) { return open.config.Unset(Key(key)); });
}

metastore_result_t* metastore_config_refresh(metastore_config_t* config,
                                             const metastore_receiver_t* then) {
  return Call(config, then, [](metastore_config& open) { return open.config.Refresh(); });
}

void metastore_config_close(metastore_config_t* config) { delete config; }
