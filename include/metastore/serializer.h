// How caches and table views turn records into values. A serialiser for T is a type with
//
//   static absl::StatusOr<std::string> Encode(const T& value);
//   static absl::StatusOr<T> Decode(const std::string& bytes);
//
// Both may run on the store's own thread, so they must be quick and must not wait for the store.
// An error or exception from Decode reaches the caller as kCorrupt. JSON is in json_serializer.h.
#pragma once

#include <metastore/store.h>

#include <memory>
#include <string>
#include <string_view>
#include <utility>

namespace metastore {

// A decoded record.
template <typename T>
struct Versioned {
  Versioned(T decoded, const Stat& state) : value(std::move(decoded)), stat(state) {}

  T value;
  Stat stat;
};

// The bytes themselves.
struct StringSerializer {
  static absl::StatusOr<std::string> Encode(const std::string& value) { return value; }
  static absl::StatusOr<std::string> Decode(const std::string& bytes) { return bytes; }
};

// The binary form of a generated Protocol Buffers message, lite or full.
template <typename Message>
struct ProtobufSerializer {
  static absl::StatusOr<std::string> Encode(const Message& message) {
    if (!message.IsInitialized()) {
      return MakeError(Error::kInvalidArgument,
                       "the message lacks required fields: " + message.InitializationErrorString());
    }
    return message.SerializeAsString();
  }

  static absl::StatusOr<Message> Decode(const std::string& bytes) {
    Message message;
    if (!message.ParsePartialFromString(bytes) || !message.IsInitialized()) {
      return MakeError(Error::kCorrupt, "it is not a " + std::string(message.GetTypeName()));
    }
    return message;
  }
};

// What lets Cache and TableView be thin shells on code that is compiled once.
namespace internal {

// A value whose type only the shell knows.
using Erased = std::shared_ptr<const void>;
using Decoder = absl::StatusOr<Erased> (*)(const Record& record);

// Takes a call's result, on any thread.
template <typename T>
using Done = absl::AnyInvocable<void(Result<T>)>;

std::shared_ptr<Executor> CallbacksOf(const Store& store);

// kCorrupt if `json` nests so deeply that converting it could overflow the stack.
absl::Status CheckJsonDepth(std::string_view json);

template <typename T, typename Serializer>
absl::StatusOr<Erased> DecodeAs(const Record& record) {
  absl::StatusOr<T> value = Serializer::Decode(record.value);
  if (!value.ok()) return value.status();
  return Erased(std::make_shared<Versioned<T>>(*std::move(value), record.stat));
}

template <typename T>
std::shared_ptr<const T> Unerase(Erased value) {
  return std::static_pointer_cast<const T>(std::move(value));
}

// Completes `promise` with what `convert` makes of a call's result. Chaining futures instead would
// need the callback executor, and so hang a callback that blocks on the outcome.
template <typename From, typename To, typename Convert>
Done<From> Into(Promise<To> promise, Convert convert) {
  return [promise = std::move(promise), convert](Result<From> result) mutable {
    if (!result.ok()) return promise.Set(result.status());
    promise.Set(convert(*std::move(result)));
  };
}

}  // namespace internal
}  // namespace metastore
