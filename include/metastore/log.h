#pragma once

#include <memory>
#include <string_view>
#include <utility>

namespace spdlog {
class logger;
}

namespace metastore {

// Writes to Options::logger, if there is one, without spdlog's headers. Control characters are
// escaped, so that stored text cannot forge a line. Thread-safe.
class Log {
 public:
  Log() = default;
  explicit Log(std::shared_ptr<spdlog::logger> logger) : logger_(std::move(logger)) {}

  void Debug(std::string_view message) const;
  void Info(std::string_view message) const;
  void Warn(std::string_view message) const;

  // Whether Debug writes anything.
  bool debugging() const;

  // Whether both write to the same logger.
  friend bool operator==(const Log&, const Log&) = default;

 private:
  std::shared_ptr<spdlog::logger> logger_;
};

}  // namespace metastore
