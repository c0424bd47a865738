// What a command runs in: the global options, the store, and the form of its output.
#pragma once

#include <metastore/store.h>

#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cli/arguments.h"
#include "cli/failure.h"
#include "cli/process.h"
#include "cli/transactions.h"
#include "core/json.h"

namespace metastore::cli {

using internal::Json;

class Context {
 public:
  Context(const Arguments& arguments, std::shared_ptr<spdlog::logger> logger);

  // Runs the command or prints its help, and gives its error.
  absl::Status Run(const Arguments& arguments);

  const std::string& url() const { return url_; }
  const Options& options() const { return options_; }
  // The URL, for commands too drastic to take the default one.
  const std::string& NamedUrl(std::string_view command) const;

  // The store, connected at the first call. One that is only read leaves no trace on the server.
  const Store& Reader() { return Connected(true); }
  // It refuses while a transaction is open, since the write would not be part of that.
  const Store& Writer();

  // Prints one result: `object` with --json, and otherwise `text`. Thread-safe.
  void Print(const Json& object, std::string_view text) const;
  // Prints the result of a command that may have fallen short, and then fails with `shortfall` if
  // that is an error. In the shell, the one JSON reply has both.
  void Conclude(Json object, std::string_view text, const absl::Status& shortfall) const;
  bool json() const { return json_; }

  bool in_shell() const { return in_shell_; }
  void EnterShell() { in_shell_ = true; }
  // The number of the line of input that is being run.
  int line() const { return line_; }
  void CountLine() { ++line_; }
  // Set in the shell between begin and commit.
  std::optional<OpenTransaction>& transaction() { return transaction_; }

  // Of the process, if the command does not fail.
  int exit_code() const { return exit_code_; }
  void set_exit_code(int code) { exit_code_ = code; }

 private:
  const Store& Connected(bool read_only);

  std::string url_;
  bool url_is_default_ = false;
  Options options_;
  bool json_;
  bool in_shell_ = false;
  int line_ = 0;
  std::optional<OpenTransaction> transaction_;
  int exit_code_ = 0;
  std::optional<Store> store_;
};

// A call in flight, which the main thread can wait for without going deaf to signals.
template <typename T>
class Call {
 public:
  explicit Call(Future<T> future) : result_(promise_.future()) {
    future.OnReady([done = done_, promise = std::move(promise_)](Result<T> result) mutable {
      promise.Set(std::move(result));
      done->Set();
    });
  }

  // False if a signal came first.
  bool Wait() const { return WaitReadable(done_->descriptor()); }
  // Blocks, whatever signal comes.
  Result<T> Get() { return result_.Get(); }

 private:
  std::shared_ptr<Latch> done_ = std::make_shared<Latch>();
  Promise<T> promise_;
  Future<T> result_;
};

// The value of `future`. Its error, or a signal, throws Failure.
template <typename T>
T Await(Future<T> future) {
  if (future.ready()) return Must(future.Get());
  Call<T> call(std::move(future));
  if (!call.Wait()) FailInterrupted();
  return Must(call.Get());
}

// Likewise, for a write, which a signal cannot take back.
template <typename T>
T AwaitWrite(Future<T> future) {
  Call<T> call(std::move(future));
  if (call.Wait()) return Must(call.Get());
  Fail(Error::kOutcomeUnknown, "interrupted; the change may have been made, so read to find out");
}

// Starts a call for each of `count` items, so many at a time, and gives `finish` each result in
// order. A signal throws Failure.
template <typename Start, typename Finish>
void Pipeline(std::size_t count, std::size_t at_once, Start start, Finish finish) {
  std::deque<decltype(start(count))> calls;
  for (std::size_t done = 0; done < count; ++done) {
    while (calls.size() < at_once && done + calls.size() < count) {
      calls.push_back(start(done + calls.size()));
    }
    auto future = std::move(calls.front());
    calls.pop_front();
    if (PendingSignal() != 0) FailInterrupted();
    if (future.ready()) {
      finish(done, future.Get());
      continue;
    }
    Call call(std::move(future));
    if (!call.Wait()) FailInterrupted();
    finish(done, call.Get());
  }
}

// The first operand, checked before any server is asked.
const std::string& PathOf(const Arguments& arguments);
// Likewise for a subtree, which may end in a slash and is "/" by default.
std::string RootOf(const Arguments& arguments, std::size_t operand = 0);

// Each of `items` on a line of its own, after `prefix` and without control characters.
std::string Lines(const std::vector<std::string>& items, std::string_view prefix = "");
// A stored value as it is, but for a terminal without control characters other than line breaks
// and tabs.
std::string ForOutput(std::string_view value);
// Sets `key` to text, or "KEY_base64" to bytes that are not UTF-8.
Json& SetBytes(Json& object, std::string_view key, std::string_view bytes);

// Enough to fill batches, and far from the store's limit on pending calls.
inline constexpr std::size_t kReadsInFlight = 256;

}  // namespace metastore::cli
