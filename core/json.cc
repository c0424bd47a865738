#include "core/json.h"

#include <metastore/error.h>

#include <limits>
#include <nlohmann/json.hpp>

#include "core/text.h"

namespace metastore::internal {

// Builds a value from the parser's events, and prints one.
struct Json::Codec {
  using Library = nlohmann::json;
  static constexpr std::size_t kDeepest = 64;

  bool Add(Json value) {
    if (++values > max_values) {
      error = "it holds more than " + FormatCount(max_values) + " values";
      return false;
    }
    if (open.empty()) {
      root = std::move(value);
    } else if (open.back().type_ == Type::kArray) {
      open.back().elements_.push_back(std::move(value));
    } else {
      open.back().members_.back().second = std::move(value);
    }
    return true;
  }
  bool Open(Json container) {
    open.push_back(std::move(container));
    if (open.size() > kDeepest) error = "it nests too deeply";
    return error.empty();
  }
  bool Close() {
    Json container = std::move(open.back());
    open.pop_back();
    return Add(std::move(container));
  }

  bool null() { return Add(Json()); }
  bool boolean(bool value) { return Add(value); }
  bool number_integer(std::int64_t value) { return Add(value); }
  bool number_unsigned(std::uint64_t value) {
    const bool fits = value <= std::numeric_limits<std::int64_t>::max();
    return Add(fits ? Json(value) : Json(static_cast<double>(value)));
  }
  bool number_float(double value, const std::string& /*text*/) { return Add(value); }
  bool string(std::string& value) { return Add(value); }
  static bool binary(Library::binary_t& /*value*/) { return false; }
  bool start_object(std::size_t /*size*/) { return Open(Object()); }
  bool key(std::string& name) {
    open.back().members_.emplace_back(name, Json());
    return true;
  }
  bool end_object() { return Close(); }
  bool start_array(std::size_t /*size*/) { return Open(Array()); }
  bool end_array() { return Close(); }
  bool parse_error(std::size_t position, const std::string& token, const Library::exception&) {
    error =
        "it breaks at byte " + std::to_string(position) + ", near " + Quote(token.substr(0, 40));
    return false;
  }

  static void PrintScalar(const Library& value, std::string& out) {
    out += value.dump(-1, ' ', false, Library::error_handler_t::replace);
  }
  static void Print(const Json& value, std::string& out) {
    const char* separator = "";
    switch (value.type_) {
      case Type::kNull:
        return PrintScalar(nullptr, out);
      case Type::kBool:
        return PrintScalar(value.integer_ != 0, out);
      case Type::kInteger:
        return PrintScalar(value.integer_, out);
      case Type::kNumber:
        return PrintScalar(value.number_, out);
      case Type::kString:
        return PrintScalar(value.string_, out);
      case Type::kArray:
        out += '[';
        for (const Json& element : value.elements_) {
          Print(element, out += std::exchange(separator, ","));
        }
        return out.push_back(']');
      case Type::kObject:
        out += '{';
        for (const auto& [name, member] : value.members_) {
          PrintScalar(name, out += std::exchange(separator, ","));
          Print(member, out += ':');
        }
        return out.push_back('}');
    }
  }

  std::size_t max_values = 0;
  std::size_t values = 0;
  Json root;
  std::vector<Json> open;
  std::string error;
};

absl::StatusOr<Json> Json::Parse(std::string_view text, std::size_t max_values) {
  Codec codec;
  codec.max_values = max_values;
  // The parser would take a NUL for the end of the text.
  if (text.find('\0') != std::string_view::npos) {
    codec.error = "it holds a NUL byte";
  } else if (Codec::Library::sax_parse(text.begin(), text.end(), &codec)) {
    return std::move(codec.root);
  }
  return MakeError(Error::kCorrupt, "not valid JSON: " + codec.error);
}

Json Json::Object() {
  Json object;
  object.type_ = Type::kObject;
  return object;
}

Json Json::Array() {
  Json array;
  array.type_ = Type::kArray;
  return array;
}

Json Json::Array(const std::vector<std::string>& strings) {
  Json array = Array();
  array.elements_.assign(strings.begin(), strings.end());
  return array;
}

Json::Json() = default;
Json::Json(bool value) : type_(Type::kBool), integer_(value ? 1 : 0) {}
Json::Json(std::int64_t value) : type_(Type::kInteger), integer_(value) {}
Json::Json(double value) : type_(Type::kNumber), number_(value) {}
Json::Json(std::string value) : type_(Type::kString), string_(std::move(value)) {}
Json::Json(std::string_view value) : Json(std::string(value)) {}
Json::Json(const char* value) : Json(std::string(value)) {}
Json::Json(const Json&) = default;
Json::Json(Json&&) noexcept = default;
Json& Json::operator=(const Json&) = default;
Json& Json::operator=(Json&&) noexcept = default;
Json::~Json() = default;

std::string Json::Dump() const {
  std::string out;
  Codec::Print(*this, out);
  return out;
}

std::optional<bool> Json::AsBool() const {
  return type_ == Type::kBool ? std::optional(integer_ != 0) : std::nullopt;
}

std::optional<std::int64_t> Json::AsInteger() const {
  return type_ == Type::kInteger ? std::optional(integer_) : std::nullopt;
}

std::optional<std::string> Json::AsString() const {
  return type_ == Type::kString ? std::optional(string_) : std::nullopt;
}

const Json& Json::operator[](std::string_view key) const {
  static const Json* const kNull = new Json;
  for (const auto& [name, member] : members_) {
    if (name == key) return member;
  }
  return *kNull;
}

Json& Json::Set(std::string_view key, Json value) {
  for (auto& [name, member] : members_) {
    if (name != key) continue;
    member = std::move(value);
    return *this;
  }
  members_.emplace_back(key, std::move(value));
  return *this;
}

Json& Json::Append(Json value) {
  elements_.push_back(std::move(value));
  return *this;
}

}  // namespace metastore::internal
