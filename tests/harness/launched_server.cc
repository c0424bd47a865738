#include "tests/harness/launched_server.h"

#include <metastore/error.h>

#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <stdexcept>

namespace metastore::testing {
namespace {

// The checkout is looked up at run time: a path compiled in would defeat the compiler's cache.
std::string FindCheckout() {
  if (const char* root = std::getenv("METASTORE_ROOT")) return root;
  std::string folder(4096, '\0');
  const ssize_t length = readlink("/proc/self/exe", folder.data(), folder.size());
  folder.resize(length < 0 ? 0 : length);
  while (!folder.empty() && access((folder + "/tests/harness/base.py").c_str(), R_OK) != 0) {
    folder.resize(folder.rfind('/'));
  }
  return folder;
}

std::string ValueOrThrow(absl::StatusOr<std::string> reply) {
  if (!reply.ok()) throw std::runtime_error(MessageOf(reply.status()));
  return *std::move(reply);
}

absl::Status SystemError(const std::string& action, int number) {
  return MakeError(Error::kInternal, "cannot " + action + ": " + std::strerror(number));
}

}  // namespace

absl::StatusOr<std::unique_ptr<LaunchedServer>> LaunchedServer::Start(
    const std::string& kind, int nodes, const std::map<std::string, std::string>& settings) {
  const std::string checkout = FindCheckout();
  if (checkout.empty()) {
    return MakeError(Error::kInternal, "cannot find tests/harness; set METASTORE_ROOT");
  }
  std::vector<std::string> words = {"env",    "-C",
                                    checkout, "/usr/bin/python3",
                                    "-m",     "tests.harness",
                                    kind,     std::to_string(nodes)};
  for (const auto& [name, value] : settings) words.push_back(name + '=' += value);
  std::vector<char*> argv;
  argv.reserve(words.size() + 1);
  for (std::string& word : words) argv.push_back(word.data());
  argv.push_back(nullptr);

  int ends[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) {
    return SystemError("make a socket pair", errno);
  }
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
  pid_t launcher = 0;
  const int failure = posix_spawnp(&launcher, argv[0], &actions, nullptr, argv.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  close(ends[1]);
  if (failure != 0) {
    close(ends[0]);
    return SystemError("run the server launcher", failure);
  }

  std::unique_ptr<LaunchedServer> server(new LaunchedServer(launcher, ends[0]));
  if (auto started = server->ReadReply(); !started.ok()) return started.status();
  return server;
}

LaunchedServer::~LaunchedServer() {
  shutdown(socket_, SHUT_WR);
  while (waitpid(launcher_, nullptr, 0) < 0 && errno == EINTR) {
  }
  close(socket_);
}

std::string LaunchedServer::NewUrl() { return ValueOrThrow(Call("new_url")); }

std::string LaunchedServer::Address(int node) { return ValueOrThrow(CallOn("address", node)); }

int LaunchedServer::Leader() { return std::stoi(ValueOrThrow(Call("leader"))); }

absl::StatusOr<std::string> LaunchedServer::CallOn(const std::string& method, int node) {
  return Call(method, {std::to_string(node)});
}

absl::StatusOr<std::string> LaunchedServer::Call(const std::string& method,
                                                 const std::vector<std::string>& arguments) {
  std::string request = method;
  for (const std::string& argument : arguments) request += '\t' + argument;
  request += '\n';
  if (send(socket_, request.data(), request.size(), MSG_NOSIGNAL) < 0) {
    return SystemError("reach the server launcher", errno);
  }
  return ReadReply();
}

absl::StatusOr<std::string> LaunchedServer::ReadReply() const {
  std::string line;
  while (!line.ends_with('\n')) {
    char byte = 0;
    const ssize_t count = read(socket_, &byte, 1);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return MakeError(Error::kInternal, "the server launcher died");
    line += byte;
  }
  line.pop_back();
  std::string result = line.substr(line.find('\t') + 1);
  if (line.starts_with("ok\t")) return result;
  return MakeError(line.starts_with("missing\t") ? Error::kUnsupported : Error::kInternal, result);
}

}  // namespace metastore::testing
