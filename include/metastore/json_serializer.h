// JSON values for caches and table views. Including this needs nlohmann/json.
#pragma once

#include <metastore/serializer.h>

#include <nlohmann/json.hpp>
#include <string>

namespace metastore {

// For nlohmann::json itself, and for any type with its to_json and from_json. A document may nest
// 100 levels deep.
template <typename T>
struct JsonSerializer {
  static absl::StatusOr<std::string> Encode(const T& value) {
    try {
      std::string bytes = nlohmann::json(value).dump();
      const absl::Status readable = internal::CheckJsonDepth(bytes);
      if (!readable.ok()) return MakeError(Error::kInvalidArgument, MessageOf(readable));
      return bytes;
    } catch (const nlohmann::json::exception& error) {
      return MakeError(Error::kInvalidArgument, error.what());
    }
  }

  static absl::StatusOr<T> Decode(const std::string& bytes) {
    if (absl::Status depth = internal::CheckJsonDepth(bytes); !depth.ok()) return depth;
    try {
      return absl::StatusOr<T>(absl::in_place, nlohmann::json::parse(bytes).template get<T>());
    } catch (const nlohmann::json::exception& error) {
      return MakeError(Error::kCorrupt, error.what());
    }
  }
};

}  // namespace metastore
