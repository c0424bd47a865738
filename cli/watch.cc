// `metastore watch`.
#include <fmt/core.h>

#include <deque>
#include <mutex>

#include "cli/context.h"
#include "core/text.h"

namespace metastore::cli {
namespace {

// Prints events in their order, each with its record if `values`. All but Announce runs on the
// store's callback executor.
class EventPrinter : public std::enable_shared_from_this<EventPrinter> {
 public:
  // `store` is that of `context`. A copy would keep it open from within its own callbacks.
  EventPrinter(const Context& context, const Store& store, std::string root, bool values)
      : context_(context), store_(store), root_(std::move(root)), values_(values) {}

  // An event can arrive before the main thread learns that the watch is armed, so both call this.
  void Announce() {
    std::call_once(announced_, [this] { Print("ready", root_, Json::Object(), ""); });
  }

  // No read starts after this.
  void Stop() {
    const std::lock_guard lock(mutex_);
    stopped_ = true;
  }

  void Add(const Event& event) {
    Announce();
    if (waiting_.size() < kMostWaiting) {
      waiting_.push_back({event});
    } else {
      waiting_.back() = {{EventType::kResync, root_}};
    }
    Advance();
  }

 private:
  static constexpr std::size_t kMostWaiting = 100'000;
  static constexpr std::size_t kMostReads = 64;

  struct Line {
    Event event;
    std::optional<Result<std::optional<Record>>> reading = std::nullopt;
  };

  bool NeedsRead(const Event& event) const {
    return values_ && (event.type == EventType::kCreated || event.type == EventType::kModified);
  }

  void Advance() {
    do {
      for (; started_ < std::min(waiting_.size(), kMostReads); ++started_) {
        if (NeedsRead(waiting_[started_].event)) Read(waiting_[started_]);
      }
    } while (PrintFirst());
  }

  // A deque's elements stay where they are while others are added and removed at its ends.
  void Read(Line& line) {
    const std::lock_guard lock(mutex_);
    if (stopped_) return;
    store_.Get(line.event.path).OnReady([self = shared_from_this(), &line](auto reading) {
      if (ErrorOf(reading) == Error::kClosed) return;
      line.reading = std::move(reading);
      self->Advance();
    });
  }

  bool PrintFirst() {
    if (waiting_.empty()) return false;
    const auto& [event, reading] = waiting_.front();
    if (NeedsRead(event) && !reading) return false;
    Json more = Json::Object();
    std::string text;
    if (reading && !reading->ok()) {
      more.Set("error", Name(ErrorOf(*reading))).Set("message", MessageOf(reading->status()));
      text = fmt::format(" (unread: {})", MessageOf(reading->status()));
    } else if (reading && **reading) {
      const Record& record = ***reading;
      SetBytes(more.Set("version", record.stat.version.ToString()), "value", record.value);
      text = " = " + record.value;
    } else if (reading || (values_ && event.type == EventType::kDeleted)) {
      more.Set("value", Json());
      if (reading) text = " (gone by now)";
    }
    Print(Name(event.type), event.path, more, text);
    waiting_.pop_front();
    --started_;
    return true;
  }

  void Print(std::string_view name, std::string_view path, const Json& more,
             std::string_view text) const {
    Json object = Json::Object().Set("event", name).Set("path", path);
    for (const auto& [key, value] : more.members()) object.Set(key, value);
    context_.Print(object, fmt::format("{} {}{}\n", name, internal::Printable(path),
                                       internal::Printable(text)));
  }

  const Context& context_;
  const Store& store_;
  const std::string root_;
  const bool values_;
  std::once_flag announced_;
  std::mutex mutex_;
  bool stopped_ = false;
  std::deque<Line> waiting_;
  // So many of the first have had their read started, or need none.
  std::size_t started_ = 0;
};

}  // namespace

void Watch(Context& context, const Arguments& arguments) {
  const std::string root = RootOf(arguments);
  const Store& store = context.Reader();
  const auto printer =
      std::make_shared<EventPrinter>(context, store, root, arguments.Has("values"));
  const Subscription stopping([printer] { printer->Stop(); });
  const Subscription watch =
      Await(store.Watch(root, [printer](const Event& event) { printer->Add(event); }));
  printer->Announce();
  WaitWhileRead();
}

}  // namespace metastore::cli
