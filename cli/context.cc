#include "cli/context.h"

#include <absl/strings/escaping.h>
#include <fmt/core.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <cstdlib>
#include <utility>

#include "core/text.h"

namespace metastore::cli {
namespace {

constexpr std::string_view kDefaultUrl = "oxia://localhost:6648";

Duration PositiveTime(const Arguments& arguments, std::string_view option, Duration otherwise) {
  const Duration time = arguments.Time(option).value_or(otherwise);
  if (time == Duration::zero()) Refuse(fmt::format("--{} must be more than zero", option));
  return time;
}

}  // namespace

Context::Context(const Arguments& arguments, std::shared_ptr<spdlog::logger> logger)
    : json_(arguments.Has("json")) {
  const char* const variable = std::getenv("METASTORE_URL");
  if (const auto url = arguments.Text("store")) {
    url_ = *url;
  } else if (variable != nullptr && *variable != '\0') {
    url_ = variable;
  } else {
    url_ = kDefaultUrl;
    url_is_default_ = true;
  }
  options_.timeout = PositiveTime(arguments, "timeout", options_.timeout);
  options_.session_timeout = PositiveTime(arguments, "session-timeout", options_.session_timeout);
  options_.credentials_file = arguments.Text("credentials").value_or("");
  options_.inherit_acls = InheritAcls::kOwnRecords;
  options_.logger = std::move(logger);
  if (arguments.command != nullptr) {
    // It is the value of a queued lock's entry, and so all that other libraries see of a holder.
    utsname system{};
    uname(&system);
    options_.name =
        fmt::format("metastore {} {}@{}", arguments.command->name, getpid(), +system.nodename);
  }
}

absl::Status Context::Run(const Arguments& arguments) {
  try {
    if (arguments.Has("help")) {
      Arguments topic;
      topic.operands = arguments.command ? SplitLine(arguments.command->name) : arguments.operands;
      Help(*this, topic);
    } else {
      arguments.command->run(*this, arguments);
    }
    return absl::OkStatus();
  } catch (const Failure& failure) {
    return failure.status;
  }
}

const std::string& Context::NamedUrl(std::string_view command) const {
  if (!url_is_default_) return url_;
  Refuse(
      fmt::format("`{}` does not guess its store; give --store URL or set METASTORE_URL", command));
}

const Store& Context::Writer() {
  if (transaction_) Refuse("only put, rm and check can be part of a transaction");
  return Connected(false);
}

const Store& Context::Connected(bool read_only) {
  if (store_) return *store_;
  Options options = options_;
  options.read_only = read_only;
  store_ = Must(Open(url_, options));
  try {
    Await(store_->Ready());
  } catch (const Failure& failure) {
    if (!url_is_default_ || ErrorOf(failure.status) != Error::kUnavailable) throw;
    Fail(Error::kUnavailable,
         MessageOf(failure.status) + "; give --store URL, or start `metastore serve`");
  }
  return *store_;
}

void Context::Print(const Json& object, std::string_view text) const {
  if (json_) {
    WriteOutput(object.Dump() + '\n');
  } else {
    WriteOutput(text);
  }
}

void Context::Conclude(Json object, std::string_view text, const absl::Status& shortfall) const {
  const bool one_reply = in_shell_ && json_;
  if (one_reply && !shortfall.ok()) {
    object.Set("error", Name(ErrorOf(shortfall))).Set("message", MessageOf(shortfall));
  }
  Print(object, text);
  if (!one_reply) Must(shortfall);
}

const std::string& PathOf(const Arguments& arguments) {
  Must(ValidatePath(arguments.operands[0]));
  return arguments.operands[0];
}

std::string RootOf(const Arguments& arguments, std::size_t operand) {
  std::string root = operand < arguments.operands.size() ? arguments.operands[operand] : "/";
  if (root.size() > 2 && root.ends_with('/')) root.pop_back();
  Must(ValidatePath(root));
  return root;
}

std::string Lines(const std::vector<std::string>& items, std::string_view prefix) {
  std::string text;
  for (const std::string& item : items) {
    text += fmt::format("{}{}\n", prefix, internal::Printable(item));
  }
  return text;
}

std::string ForOutput(std::string_view value) {
  if (isatty(STDOUT_FILENO) == 0) return std::string(value);
  std::string text;
  while (true) {
    const std::size_t layout = value.find_first_of("\n\t");
    text += internal::Printable(value.substr(0, layout));
    if (layout == std::string_view::npos) return text;
    text += value[layout];
    value.remove_prefix(layout + 1);
  }
}

Json& SetBytes(Json& object, std::string_view key, std::string_view bytes) {
  if (internal::IsUtf8(bytes)) return object.Set(key, bytes);
  return object.Set(fmt::format("{}_base64", key),
                    absl::Base64Escape(absl::string_view(bytes.data(), bytes.size())));
}

}  // namespace metastore::cli
