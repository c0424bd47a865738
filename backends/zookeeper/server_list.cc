#include "backends/zookeeper/server_list.h"

#include <arpa/inet.h>
#include <fmt/core.h>
#include <netdb.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <mutex>
#include <optional>
#include <thread>
#include <tuple>
#include <utility>

#include "core/fork.h"
#include "core/resources.h"
#include "core/text.h"

namespace metastore::internal::zk {
namespace {

using Lookup = absl::StatusOr<std::vector<std::string>>;
using Clock = std::chrono::steady_clock;

// A store that is open never goes this long without trying for a session.
constexpr auto kForgetAfter = std::chrono::minutes(10);
constexpr std::size_t kMaxDeparted = 64;

bool IsNumeric(const std::string& host) {
  in6_addr ignored = {};
  return inet_pton(AF_INET, host.c_str(), &ignored) == 1 ||
         inet_pton(AF_INET6, host.c_str(), &ignored) == 1;
}

bool Contains(const std::vector<HostPort>& hosts, const HostPort& host) {
  return std::find(hosts.begin(), hosts.end(), host) != hosts.end();
}

}  // namespace

Lookup ResolveBySystem(const std::string& name) {
  addrinfo hints = {};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (const int result = getaddrinfo(name.c_str(), nullptr, &hints, &found); result != 0) {
    return MakeError(Error::kUnavailable, ToLower(gai_strerror(result)));
  }
  std::vector<std::string> addresses;
  for (const addrinfo* each = found; each != nullptr; each = each->ai_next) {
    std::array<char, NI_MAXHOST> text = {};
    if (getnameinfo(each->ai_addr, each->ai_addrlen, text.data(), text.size(), nullptr, 0,
                    NI_NUMERICHOST) == 0) {
      addresses.emplace_back(text.data());
    }
  }
  freeaddrinfo(found);
  return addresses;
}

// Shared by the sessions of one store, which all run on its loop.
struct ServerList::Memory {
  std::vector<HostPort> members;
  // The server that listed them, until its address has been found among theirs.
  std::optional<HostPort> unproven_source;
  // The addresses of servers that have left.
  std::vector<HostPort> departed;
  std::atomic<Clock::time_point> last_used = Clock::now();
};

std::shared_ptr<ServerList::Memory> ServerList::Recall(const std::string& store) {
  struct Memories {
    ForkSafeMutex mutex;
    std::map<std::string, std::shared_ptr<Memory>> by_store;
  };
  // Never destroyed, since a store may outlive main.
  static auto& memories = *new Memories;

  const std::lock_guard lock(memories.mutex);
  std::shared_ptr<Memory>& slot = memories.by_store[store];
  if (!slot) slot = std::make_shared<Memory>();
  std::shared_ptr<Memory> memory = slot;
  std::erase_if(memories.by_store, [old = Clock::now() - kForgetAfter](const auto& entry) {
    return entry.second.use_count() == 1 && entry.second->last_used.load() < old;
  });
  return memory;
}

ServerList::ServerList(const BackendContext& context, Resolver resolver, Task on_lookup)
    : loop_(context.loop),
      given_(context.url.hosts),
      resolver_(std::move(resolver)),
      on_lookup_(std::move(on_lookup)),
      salt_(std::to_string(context.loop->Random())),
      memory_(Recall(context.identity + ' ' + context.url.ToString())) {}

ServerList::~ServerList() { memory_->last_used = Clock::now(); }

void ServerList::Refresh() {
  std::set<std::string> wanted;
  for (const HostPort& host : given_) wanted.insert(host.host);
  for (const HostPort& host : memory_->members) wanted.insert(host.host);
  std::erase_if(names_, [&](const auto& entry) { return !wanted.contains(entry.first); });
  for (const std::string& name : wanted) LookUp(name);
  CheckSource();
}

// Each lookup has a thread, so that one slow name delays no other, and none delays the loop.
void ServerList::LookUp(const std::string& name) {
  Name& entry = names_[name];
  if (IsNumeric(name)) {
    entry.addresses = {name};
    return;
  }
  if (std::exchange(entry.resolving, true)) return;
  auto thread = StartThread(
      [name, resolver = resolver_, weak_loop = std::weak_ptr(loop_), weak = weak_from_this()] {
        Lookup found = resolver(name);
        const auto loop = weak_loop.lock();
        if (!loop) return;
        loop->Post([weak, name, found = std::move(found)]() mutable {
          if (const auto self = weak.lock()) self->OnLookup(name, std::move(found));
        });
      });
  if (thread.ok()) return thread->detach();
  entry.resolving = false;
  entry.problem = MakeError(Error::kUnavailable,
                            fmt::format("cannot look up {}: {}", name, MessageOf(thread.status())));
}

void ServerList::OnLookup(const std::string& name, absl::StatusOr<std::vector<std::string>> found) {
  Name& entry = names_[name];
  entry.resolving = false;
  entry.problem = found.status();
  if (found.ok()) entry.addresses = *std::move(found);
  CheckSource();
  on_lookup_();
}

bool ServerList::resolving() const {
  return std::any_of(names_.begin(), names_.end(),
                     [](const auto& entry) { return entry.second.resolving; });
}

std::vector<std::string> ServerList::Problems() const {
  std::vector<std::string> problems;
  for (const auto& [name, entry] : names_) {
    if (!entry.addresses.empty()) continue;
    const std::string cause = entry.problem.ok() ? "no answer yet" : MessageOf(entry.problem);
    problems.push_back(fmt::format("cannot resolve {}: {}", Quote(name), cause));
  }
  return problems;
}

void ServerList::SetMembers(std::vector<HostPort> members, const HostPort& source) {
  std::vector<HostPort>& departed = memory_->departed;
  // A session stays with one ensemble, so the server that it is on may have left the list since.
  const bool proven =
      (std::exchange(has_listed_, true) || Contains(departed, source)) && !memory_->unproven_source;
  if (!proven) memory_->unproven_source = source;
  for (const HostPort& member : memory_->members) {
    if (Contains(members, member)) continue;
    for (const HostPort& address : AddressesOf({member})) departed.push_back(address);
  }
  if (departed.size() > kMaxDeparted)
    departed.erase(departed.begin(), departed.end() - kMaxDeparted);
  if (members != memory_->members) {
    memory_->members = std::move(members);
    Refresh();
  }
  CheckSource();
}

void ServerList::CheckSource() {
  std::optional<HostPort>& source = memory_->unproven_source;
  if (source && IsMember(*source)) source.reset();
}

bool ServerList::IsOfThisStore(const HostPort& address, const std::vector<HostPort>& listed) const {
  const auto another_member = [&](const HostPort& host) {
    return Contains(memory_->members, host) && !Contains(AddressesOf({host}), address);
  };
  return Contains(AddressesOf(given_), address) || listed == memory_->members ||
         std::ranges::any_of(listed, another_member);
}

std::vector<HostPort> ServerList::AddressesOf(const std::vector<HostPort>& hosts) const {
  std::vector<HostPort> addresses;
  for (const HostPort& host : hosts) {
    const auto entry = names_.find(host.host);
    if (entry == names_.end()) continue;
    for (const std::string& numeric : entry->second.addresses) {
      HostPort address{numeric, host.port};
      if (!Contains(addresses, address)) addresses.push_back(std::move(address));
    }
  }
  return addresses;
}

std::vector<HostPort> ServerList::Addresses() const {
  const std::vector<HostPort> given = AddressesOf(given_);
  std::vector<HostPort> members;
  if (!memory_->unproven_source) members = AddressesOf(memory_->members);
  std::vector<HostPort> all = given;
  std::copy_if(members.begin(), members.end(), std::back_inserter(all),
               [&](const HostPort& member) { return !Contains(given, member); });

  // The URL comes first, since the ensemble's own addresses may not be reachable from here.
  const auto rank = [&](const HostPort& address) {
    const bool left = Contains(memory_->departed, address) && !Contains(members, address);
    return std::tuple(left, !Contains(given, address),
                      std::hash<std::string>()(salt_ + address.ToString()));
  };
  std::sort(all.begin(), all.end(),
            [&](const HostPort& a, const HostPort& b) { return rank(a) < rank(b); });
  return all;
}

std::string ServerList::NameOf(const HostPort& address) const {
  for (const std::vector<HostPort>* hosts : {&given_, &std::as_const(memory_->members)}) {
    for (const HostPort& host : *hosts) {
      if (Contains(AddressesOf({host}), address)) return host.host;
    }
  }
  return address.host;
}

bool ServerList::IsMember(const HostPort& address) const {
  return Contains(AddressesOf(memory_->members), address);
}

}  // namespace metastore::internal::zk
