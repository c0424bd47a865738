#include <metastore/log.h>
#include <spdlog/logger.h>

#include "core/fork.h"
#include "core/text.h"

namespace metastore {
namespace {

void Emit(spdlog::logger* logger, spdlog::level::level_enum level, std::string_view message) {
  if (logger == nullptr || !logger->should_log(level)) return;
  const std::string line = internal::Printable(message);
  const internal::ForkGuard guard;  // a sink has a mutex, and a child may log too
  logger->log(level, spdlog::string_view_t(line));
}

}  // namespace

void Log::Debug(std::string_view message) const {
  Emit(logger_.get(), spdlog::level::debug, message);
}

void Log::Info(std::string_view message) const {
  Emit(logger_.get(), spdlog::level::info, message);
}

void Log::Warn(std::string_view message) const {
  Emit(logger_.get(), spdlog::level::warn, message);
}

bool Log::debugging() const { return logger_ && logger_->should_log(spdlog::level::debug); }

}  // namespace metastore
