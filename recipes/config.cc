#include <fmt/core.h>
#include <metastore/config.h>

#include <mutex>
#include <utility>

#include "core/fork.h"
#include "core/text.h"
#include "recipes/document.h"

namespace metastore {
namespace {

using internal::Json;
using internal::Quote;
using internal::View;

constexpr std::size_t kMaxOverrides = 5000;

struct Stored {
  std::uint64_t generation = 0;
  Settings overrides;
};

absl::StatusOr<Stored> Parse(const Json& json) {
  const absl::StatusOr<std::uint64_t> generation = internal::CountIn(json, "generation");
  if (!generation.ok()) return generation.status();
  const Json& overrides = json["overrides"];
  if (overrides.type() != Json::Type::kObject) return internal::Malformed("overrides", "an object");
  Stored stored{.generation = *generation, .overrides = {}};
  for (const auto& [key, value] : overrides.members()) {
    // Someone who edits by hand may well leave the quotes off a number.
    if (value.is_null() || value.type() == Json::Type::kArray ||
        value.type() == Json::Type::kObject) {
      return internal::Malformed(key, "a string");
    }
    stored.overrides[key] = value.AsString().value_or(value.Dump());
  }
  return stored;
}

std::optional<std::string> Lookup(const Settings& settings, std::string_view key) {
  const auto found = settings.find(key);
  return found == settings.end() ? std::nullopt : std::optional(found->second);
}

// The document with `key` set to `value`, or removed; nullopt if it is so already.
absl::StatusOr<std::optional<Json>> Override(Stored stored, const std::string& key,
                                             const std::optional<std::string>& value) {
  if (Lookup(stored.overrides, key) == value) return std::nullopt;
  stored.overrides.erase(key);
  if (value && stored.overrides.size() >= kMaxOverrides) {
    return MakeError(Error::kInvalidArgument,
                     fmt::format("it already has {} overrides; unset one first",
                                 internal::FormatCount(kMaxOverrides)));
  }
  if (value) stored.overrides.emplace(key, *value);
  Json overrides = Json::Object();
  for (const auto& [name, text] : stored.overrides) overrides.Set(name, text);
  return internal::NextDocument(stored.generation).Set("overrides", std::move(overrides));
}

// The error never shows the value, which may be a secret.
absl::Status Validate(const ConfigOptions& options, std::string_view key, std::string_view value) {
  const auto validator = options.validators.find(key);
  if (validator == options.validators.end() || !validator->second) return absl::OkStatus();
  absl::Status verdict;
  try {
    verdict = validator->second(value);
  } catch (...) {
    verdict = internal::CurrentExceptionAsStatus();
  }
  if (verdict.ok()) return verdict;
  return MakeError(Error::kInvalidArgument,
                   fmt::format("the value of {} is refused: {}", Quote(key), MessageOf(verdict)));
}

// The settings in force once `row` has replaced those of `before`.
ConfigSnapshot Apply(const ConfigOptions& options, const ConfigSnapshot& before,
                     const View::Row& row) {
  const auto stored = internal::StateOf<Stored>(row.value);
  ConfigSnapshot next;
  next.generation = stored.generation;
  next.problem = row.problem;
  for (const auto& [key, value] : stored.overrides) {
    const std::optional<std::string> last_good = Lookup(before.overrides, key);
    const absl::Status verdict =
        last_good == value ? absl::OkStatus() : Validate(options, key, value);
    next.problem.Update(verdict);
    if (verdict.ok() || last_good) next.overrides.emplace(key, verdict.ok() ? value : *last_good);
  }
  next.values = next.overrides;
  next.values.insert(options.base.begin(), options.base.end());
  return next;
}

std::vector<std::string> ChangedKeys(const Settings& before, const Settings& after) {
  Settings either = before;
  either.insert(after.begin(), after.end());
  std::vector<std::string> changed;
  for (const auto& [key, value] : either) {
    if (Lookup(before, key) != Lookup(after, key)) changed.push_back(key);
  }
  return changed;
}

}  // namespace

struct DynamicConfig::Owner {
  Owner(const Store& store, std::string_view path, ConfigOptions given)
      : document(store, path, internal::DecodeDocument<Stored, Parse>,
                 internal::GenerationOf<Stored>),
        options(std::move(given)) {}

  // Validators are the user's code, so they cannot run on the loop. Nor can they wait for the
  // callback executor, where a promoted leader may block on Refresh. So readers run them.
  std::shared_ptr<const ConfigSnapshot> Settle() {
    const std::lock_guard lock(mutex);
    if (View::RowPtr row = document.row(); row != applied) {
      snapshot = std::make_shared<ConfigSnapshot>(Apply(options, *snapshot, *row));
      applied = std::move(row);
      if (ErrorOf(snapshot->problem) == Error::kInvalidArgument) {
        document.core().log().Warn(MessageOf(Annotate(snapshot->problem, document.path())));
      }
    }
    return snapshot;
  }

  Future<void> Write(std::string_view key, const std::optional<std::string>& value) const {
    absl::Status valid;
    if (key.empty() || !internal::IsUtf8(key) || (value && !internal::IsUtf8(*value))) {
      valid = MakeError(Error::kInvalidArgument,
                        fmt::format("cannot change {}: keys and values must be UTF-8, and a key "
                                    "must not be empty",
                                    Quote(key)));
    } else if (value) {
      valid = Validate(options, key, *value);
    }
    if (!valid.ok()) return document.core().Refuse<void>(Annotate(valid, document.path()));

    auto edit = [key = std::string(key), value](const internal::Erased& decoded) {
      return Override(internal::StateOf<Stored>(decoded), key, value);
    };
    // Repeating it could bring back a value that someone has replaced since.
    return document.core().Run(
        [document = document, edit] { return document.Change(edit, internal::InDoubt::kCheck); },
        key.size() + (value ? value->size() : 0));
  }

  const internal::Document document;
  const ConfigOptions options;
  // Keeps `snapshot` up with each document, so that the last good value is the latest one.
  Subscription settler;

  internal::ForkSafeMutex mutex;
  View::RowPtr applied;
  std::shared_ptr<const ConfigSnapshot> snapshot = std::make_shared<ConfigSnapshot>();
};

Future<DynamicConfig> DynamicConfig::Open(const Store& store, std::string_view path,
                                          const ConfigOptions& options) {
  const DynamicConfig config(std::make_shared<Owner>(store, path, options));
  config.owner_->settler = config.OnChange([](const auto&, const auto&) {});
  return config.owner_->document.core().Run(
      [config] { return internal::After(config.owner_->document.Start(), config); });
}

std::optional<std::string> DynamicConfig::Get(std::string_view key) const {
  return Lookup(Snapshot()->values, key);
}

std::shared_ptr<const ConfigSnapshot> DynamicConfig::Snapshot() const { return owner_->Settle(); }

Future<void> DynamicConfig::Set(std::string_view key, std::string_view value) const {
  return owner_->Write(key, std::string(value));
}

Future<void> DynamicConfig::Unset(std::string_view key) const {
  return owner_->Write(key, std::nullopt);
}

Future<void> DynamicConfig::Refresh() const {
  return owner_->document.core().Run([owner = owner_] { return owner->document.Refresh(); });
}

Subscription DynamicConfig::OnChange(Listener listener) const {
  return owner_->document.view().Subscribe(
      [weak = std::weak_ptr(owner_), listener = std::move(listener),
       told = std::shared_ptr<const ConfigSnapshot>()](const auto&...) mutable {
        const std::shared_ptr<Owner> owner = weak.lock();
        if (!owner) return;
        const auto now = owner->Settle();
        const auto before = std::exchange(told, now);
        if (before && before->overrides == now->overrides && before->problem == now->problem)
          return;
        listener(*now, ChangedKeys(before ? before->values : Settings(), now->values));
      });
}

}  // namespace metastore
