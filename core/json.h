// A JSON value. It keeps the parser's large header out of every other file, and never throws.
#pragma once

#include <absl/status/statusor.h>

#include <concepts>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace metastore::internal {

class Json {
 public:
  enum class Type { kNull, kBool, kInteger, kNumber, kString, kArray, kObject };
  using Member = std::pair<std::string, Json>;

  // kCorrupt, saying where, for malformed text, more than 64 levels or too many values. A value
  // takes a hundred bytes here and as few as two in the text. The default is more than a record
  // can hold of distinct names.
  static absl::StatusOr<Json> Parse(std::string_view text, std::size_t max_values = 200'000);

  static Json Object();
  static Json Array();
  static Json Array(const std::vector<std::string>& strings);

  Json();
  Json(bool value);
  Json(std::int64_t value);
  template <std::integral Integer>
  Json(Integer value) : Json(static_cast<std::int64_t>(value)) {}
  Json(double value);
  Json(std::string value);
  Json(std::string_view value);
  Json(const char* value);

  Json(const Json&);
  Json(Json&&) noexcept;
  Json& operator=(const Json&);
  Json& operator=(Json&&) noexcept;
  ~Json();

  // One line. Bytes that are not UTF-8 become U+FFFD.
  std::string Dump() const;

  Type type() const { return type_; }
  bool is_null() const { return type_ == Type::kNull; }

  // nullopt for a value of another type.
  std::optional<bool> AsBool() const;
  std::optional<std::int64_t> AsInteger() const;
  std::optional<std::string> AsString() const;

  // Empty for a value of another type. Members keep their order.
  const std::vector<Json>& elements() const { return elements_; }
  const std::vector<Member>& members() const { return members_; }
  // Null if there is no such member.
  const Json& operator[](std::string_view key) const;

  // For an object and an array. Both return this value.
  Json& Set(std::string_view key, Json value);
  Json& Append(Json value);

 private:
  struct Codec;

  Type type_ = Type::kNull;
  std::int64_t integer_ = 0;  // a bool too
  double number_ = 0;
  std::string string_;
  std::vector<Json> elements_;
  std::vector<Member> members_;
};

}  // namespace metastore::internal
