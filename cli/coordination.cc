// The commands for self-healing locks, elections and dynamic configuration.
#include <metastore/config.h>
#include <metastore/election.h>
#include <metastore/resource_lock.h>
#include <metastore/tokens.h>

#include <fmt/core.h>

#include <utility>

#include "cli/context.h"
#include "core/text.h"

namespace metastore::cli {
namespace {

using internal::Printable;

std::string TokenText(Token token) { return token == 0 ? "" : fmt::format(", token {}", token); }

void PrintLockEvent(const Context& context, const LockEvent& event) {
  context.Print(Json::Object().Set("event", Name(event.state)).Set("token", event.token),
                fmt::format("{}{}\n", Name(event.state), TokenText(event.token)));
}

std::optional<std::string> KeyOf(const Arguments& arguments) {
  if (arguments.operands.size() < 2) return std::nullopt;
  return arguments.operands[1];
}

// All settings, or only the one with `key`.
Json DescribeSettings(const Settings& settings,
                      const std::optional<std::string>& key = std::nullopt) {
  Json config = Json::Object();
  for (const auto& [name, value] : settings) {
    if (!key || name == *key) config.Set(name, value);
  }
  return Json::Object().Set("config", std::move(config));
}

std::string Assignments(const Json& described) {
  std::vector<std::string> lines;
  for (const auto& [name, value] : described["config"].members()) {
    lines.push_back(fmt::format("{}={}", name, *value.AsString()));
  }
  return Lines(lines);
}

}  // namespace

void Hold(Context& context, const Arguments& arguments) {
  const std::string& path = PathOf(arguments);
  const LockManager locks(context.Writer());
  const ResourceLock lock =
      Await(locks.Acquire(path, arguments.operands[1], {.takeover = arguments.Has("takeover")}));

  // Listeners run in order, so `ended` comes after every earlier event has been printed.
  Latch ended;
  LockEvent last;
  const Subscription changes = lock.OnChange([&](const LockEvent& event) {
    if (event.state == LockState::kHeld || event.state == LockState::kSuspended) {
      return PrintLockEvent(context, event);
    }
    last = event;
    ended.Set();
  });
  if (WaitReadable(ended.descriptor())) {
    PrintLockEvent(context, last);
    Fail(Error::kLockLost, fmt::format("lost the lock {}: {}", path, last.detail));
  }
  // A script may take the lock as soon as it reads "released", so the record goes first.
  Must(lock.Release().Get());
  PrintLockEvent(context, {.state = LockState::kReleased, .token = 0, .detail = ""});
}

void Elect(Context& context, const Arguments& arguments) {
  const std::string& path = PathOf(arguments);
  const Candidate candidate = Await(Election(context.Writer(), path).Stand(arguments.operands[1]));
  Subscription changes = candidate.OnChange([&context](const Leadership& now) {
    const bool vacant = now.role == Role::kNoLeader;
    context.Print(Json::Object()
                      .Set("event", Name(now.role))
                      .Set("leader", vacant ? Json() : Json(now.leader))
                      .Set("token", now.token),
                  fmt::format("{}{}{}{}\n", Name(now.role), vacant ? "" : " ",
                              Printable(now.leader), TokenText(now.token)));
  });
  WaitForSignal();
  changes.Cancel();
  Must(candidate.Resign().Get());
}

void TokensRaise(Context& context, const Arguments& arguments) {
  const std::string text = arguments.Text("above").value_or("");
  const auto above = internal::ParseNumber<Token>(internal::Trim(text));
  if (!above || *above < 0) {
    Refuse(fmt::format("--above takes a fencing token, which is a whole number, not {}",
                       internal::Quote(text)));
  }
  Call call(RaiseTokens(context.Writer(), *above));
  if (!call.Wait()) {
    Fail(Error::kOutcomeUnknown,
         "interrupted; run it again, since clients of release 0.1.0 may take no writes until then");
  }
  const std::uint32_t epoch = Must(call.Get());
  context.Print(Json::Object().Set("epoch", epoch),
                fmt::format("every later token is above {} (epoch {}); restart clients of release "
                            "0.1.0 that hold or wait for locks\n",
                            *above, epoch));
}

void ConfigGet(Context& context, const Arguments& arguments) {
  const std::string& path = PathOf(arguments);
  const auto snapshot = Await(DynamicConfig::Open(context.Reader(), path)).Snapshot();
  const std::optional<std::string> key = KeyOf(arguments);
  const Json object = DescribeSettings(snapshot->values, key);
  if (!key) return context.Print(object, Assignments(object));
  if (!snapshot->values.contains(*key)) {
    Fail(Error::kNotFound, fmt::format("{} has no setting {}", path, internal::Quote(*key)));
  }
  context.Print(object, ForOutput(snapshot->values.at(*key)) + '\n');
}

void ConfigSet(Context& context, const Arguments& arguments) {
  const std::string& path = PathOf(arguments);
  const DynamicConfig config = Await(DynamicConfig::Open(context.Writer(), path));
  AwaitWrite(config.Set(arguments.operands[1], arguments.operands[2]));
  context.Print(DescribeSettings(config.Snapshot()->values), "");
}

void ConfigUnset(Context& context, const Arguments& arguments) {
  const std::string& path = PathOf(arguments);
  const DynamicConfig config = Await(DynamicConfig::Open(context.Writer(), path));
  AwaitWrite(config.Unset(arguments.operands[1]));
  context.Print(DescribeSettings(config.Snapshot()->values), "");
}

void ConfigWatch(Context& context, const Arguments& arguments) {
  const std::string& path = PathOf(arguments);
  const DynamicConfig config = Await(DynamicConfig::Open(context.Reader(), path));
  std::string printed;
  const Subscription changes =
      config.OnChange([&](const ConfigSnapshot& now, const std::vector<std::string>& /*changed*/) {
        if (!now.problem.ok()) Complain(MessageOf(now.problem));
        const Json object = DescribeSettings(now.values, KeyOf(arguments));
        if (std::exchange(printed, object.Dump()) == object.Dump()) return;
        context.Print(object, Assignments(object) + '\n');
      });
  WaitWhileRead();
}

}  // namespace metastore::cli
