#include "capi/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/sink.h>

namespace metastore::capi {
namespace {

// A receiver that falls this far behind misses lines.
constexpr std::size_t kMostWaitingLines = 10'000;

static_assert(METASTORE_LOG_DEBUG == spdlog::level::debug - spdlog::level::info &&
              METASTORE_LOG_WARNING == spdlog::level::warn - spdlog::level::info);

class LogSink final : public spdlog::sinks::sink {
 public:
  explicit LogSink(std::weak_ptr<LogDelivery> delivery) : delivery_(std::move(delivery)) {}

  void log(const spdlog::details::log_msg& line) override {
    if (const auto delivery = delivery_.lock()) {
      delivery->Write(line.level - spdlog::level::info, {line.payload.data(), line.payload.size()});
    }
  }
  void flush() override {}
  void set_pattern(const std::string&) override {}
  void set_formatter(std::unique_ptr<spdlog::formatter>) override {}

 private:
  const std::weak_ptr<LogDelivery> delivery_;
};

void SendLine(const Listener& listener, int level, std::string line) {
  auto event = std::make_unique<Outcome>();
  event->state = level;
  event->SetMessage(std::move(line));
  listener.Send(std::move(event));
}

}  // namespace

LogDelivery::LogDelivery(const metastore_receiver_t& receiver)
    : listener_(&receiver), subscription_(listener_.Adopt({})) {
  if (receiver.queue) return;
  const std::shared_ptr<EventLoop> loop = NewEventLoop();
  thread_ = std::make_shared<internal::CallbackExecutor>(loop, Log());
  relay_ = std::make_shared<internal::Relay<int, std::string>>(
      loop, thread_, [listener = listener_](int level, const std::string& line) {
        SendLine(listener, level, line);
      });
}

std::shared_ptr<spdlog::logger> LogDelivery::NewLogger(int lowest_level) {
  if (lowest_level < METASTORE_LOG_DEBUG || lowest_level > METASTORE_LOG_WARNING) {
    Refuse("log_level is none of METASTORE_LOG_DEBUG, METASTORE_LOG_INFO, METASTORE_LOG_WARNING");
  }
  auto logger =
      std::make_shared<spdlog::logger>("metastore", std::make_shared<LogSink>(weak_from_this()));
  logger->set_level(static_cast<spdlog::level::level_enum>(lowest_level + spdlog::level::info));
  return logger;
}

void LogDelivery::Write(int level, std::string line) {
  if ((relay_ ? relay_->backlog() : listener_.backlog()) >= kMostWaitingLines) return;
  if (relay_) return relay_->Send(level, std::move(line));
  SendLine(listener_, level, std::move(line));
}

void LogDelivery::Finish() {
  subscription_->backlog->wanted = false;
  if (!relay_ || thread_->inherited()) return;
  if (internal::MayBlock() && Executor::Current() != thread_.get()) AwaitPosted(*thread_);
  relay_->Shut();
}

void AwaitPosted(Executor& executor) {
  Promise<void> promise;
  Future<void> reached = promise.future();
  executor.Post([promise = std::move(promise)] {});
  reached.Get().IgnoreError();
}

}  // namespace metastore::capi
