// `metastore edit`: a record in the user's editor, and then a compare-and-set.
#include <fmt/core.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <thread>

#include "cli/context.h"
#include "cli/records.h"
#include "core/call.h"
#include "core/path.h"
#include "core/text.h"

namespace metastore::cli {
namespace {

std::string VariableOr(const char* name, std::string otherwise) {
  const char* const value = std::getenv(name);
  return value != nullptr && !internal::Trim(value).empty() ? value : std::move(otherwise);
}

// A file in a folder that only this user can enter, since values may be secret. It has the
// record's name, by which an editor picks its syntax.
class Draft {
 public:
  Draft(std::string_view name, std::string_view value)
      : folder_(VariableOr("TMPDIR", "/tmp") + "/metastore-edit-XXXXXX") {
    if (mkdtemp(folder_.data()) == nullptr) {
      Fail(Error::kInternal, fmt::format("cannot make a folder like {}: {}; set TMPDIR", folder_,
                                         std::strerror(errno)));
    }
    file_ = fmt::format("{}/{}", folder_, name.size() <= 200 ? name : "value");
    if (std::ofstream(file_, std::ios::binary).write(value.data(), std::ssize(value)).flush())
      return;
    const int cause = errno;
    Discard();
    Fail(Error::kInternal, fmt::format("cannot write {}: {}", file_, std::strerror(cause)));
  }

  const std::string& file() const { return file_; }

  // It reads only enough to show that a value is too large.
  std::string Read() const {
    std::string value(kMaxValueBytes + 3, '\0');
    std::ifstream in(file_, std::ios::binary);
    in.read(value.data(), std::ssize(value));
    if (!in.is_open() || in.bad()) {
      Fail(Error::kInternal, fmt::format("cannot read {}: {}", file_, std::strerror(errno)));
    }
    value.resize(in.gcount());
    return value;
  }

  void Discard() const {
    std::error_code ignored;
    std::filesystem::remove_all(folder_, ignored);
  }

 private:
  std::string folder_;
  std::string file_;
};

// The variable may hold options too, so a shell reads it.
void RunEditor(const std::string& file, bool json) {
  const std::string editor = VariableOr("EDITOR", VariableOr("VISUAL", "vi"));
  // With --json, standard output is for the reply alone.
  const std::string script =
      fmt::format("trap : INT; {}{} \"$@\"", json ? "exec >&2; " : "", editor);
  std::vector<std::string> words = {"sh", "-c", script, "sh", file};
  std::vector<char*> argv;
  for (std::string& word : words) argv.push_back(word.data());
  argv.push_back(nullptr);
  pid_t pid = 0;
  if (const int error = posix_spawn(&pid, "/bin/sh", nullptr, nullptr, argv.data(), environ)) {
    Fail(Error::kInternal, fmt::format("cannot run the editor: {}", std::strerror(error)));
  }
  int status = -1;
  const Latch ended;
  std::jthread waiter([&] {
    while (waitpid(pid, &status, 0) < 0 && errno == EINTR) {
    }
    ended.Set();
  });
  while (!WaitReadable(ended.descriptor())) {
    const CaughtSignal caught = TakeSignal();
    // Ctrl-C is a key like any other to some editors.
    if (caught.number != SIGINT || !caught.from_terminal) kill(pid, SIGTERM);
  }
  waiter.join();
  if (status == 0) return;
  Fail(Error::kInternal,
       fmt::format("the editor {} {}, so nothing was written", internal::Quote(editor),
                   WIFEXITED(status) ? fmt::format("exited with {}", WEXITSTATUS(status))
                                     : "was ended by a signal"));
}

// Most editors end the last line, which would change a value such as a number or an address.
std::string WithoutAddedLineBreak(std::string value, std::string_view old) {
  if (old.ends_with('\n') || !value.ends_with('\n')) return value;
  value.pop_back();
  if (!old.ends_with('\r') && value.ends_with('\r')) value.pop_back();
  return value;
}

Written WriteIfUnchanged(const Store& store, const std::string& path,
                         const std::optional<Record>& before, std::string value) {
  if (value.size() > kMaxValueBytes) {
    Refuse(fmt::format("the value for {} is too large: the limit is {} bytes", path,
                       internal::FormatCount(kMaxValueBytes)));
  }
  // The version alone is not enough: a record that is deleted and created again may repeat it.
  const auto now = Await(store.Get(path, {.fresh = true}));
  if (now.has_value() != before.has_value() ||
      (now && (now->value != before->value || now->stat.ephemeral))) {
    Fail(Error::kBadVersion,
         fmt::format("someone else has {} {} meanwhile", now ? "written" : "deleted", path));
  }
  PutOptions options = {.if_absent = !before};
  if (before) options.if_version = before->stat.version;
  return AwaitWrite(store.Put(path, std::move(value), options));
}

}  // namespace

void Edit(Context& context, const Arguments& arguments) {
  const std::string& path = PathOf(arguments);
  Must(internal::MakePut(path, "", {}).status());
  const Store& store = context.Writer();
  const std::optional<Record> before = Await(store.Get(path, {.fresh = true}));
  if (before && before->stat.ephemeral) {
    Refuse(path + " is ephemeral, and may be someone's lock; only its owner should write it");
  }
  const std::string old = before ? before->value : "";
  if (old.size() > kMaxValueBytes) {
    Refuse(fmt::format(
        "{} has {} bytes, and only {} could be written back; use the store's own tools", path,
        internal::FormatCount(old.size()), internal::FormatCount(kMaxValueBytes)));
  }
  const Draft draft(internal::NameOf(path), old);
  std::signal(SIGCHLD, SIG_DFL);
  try {
    RunEditor(draft.file(), context.json());
    const std::string value = WithoutAddedLineBreak(draft.Read(), old);
    const bool changed = value != old;
    Json object = before ? Describe(path, before->stat) : Json::Object().Set("path", path);
    if (changed) object = Describe(path, WriteIfUnchanged(store, path, before, value).stat);
    draft.Discard();
    context.Print(object.Set("changed", changed), changed ? "" : "nothing changed\n");
  } catch (const Failure& failure) {
    std::error_code absent;
    if (!std::filesystem::exists(draft.file(), absent) || draft.Read() == old) {
      draft.Discard();
      throw;
    }
    const std::string kept = "your text is kept in " + draft.file();
    // An interrupted command prints no error.
    if (ErrorOf(failure.status) == Error::kCancelled) Complain(kept);
    Fail(ErrorOf(failure.status), fmt::format("{}; {}", MessageOf(failure.status), kept));
  }
}

}  // namespace metastore::cli
