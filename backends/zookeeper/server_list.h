#pragma once

#include <metastore/backend.h>

#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

namespace metastore::internal::zk {

// The numeric addresses of a host name. It may block, and is called from threads of its own.
using Resolver = std::function<absl::StatusOr<std::vector<std::string>>(const std::string& name)>;

absl::StatusOr<std::vector<std::string>> ResolveBySystem(const std::string& name);

// Where a session can connect: the hosts of its URL, and the members of the ensemble. The members
// are remembered for the store's later sessions, since no host of the URL may be left by then.
//
// The list of members is data, so a server that starts from a copy of another store's files lists
// that store's. A list is therefore used only if the server that gave it is in it.
class ServerList : public std::enable_shared_from_this<ServerList> {
 public:
  // `on_lookup` is called when a lookup ends.
  ServerList(const BackendContext& context, Resolver resolver, Task on_lookup);
  ~ServerList();
  ServerList(const ServerList&) = delete;
  ServerList& operator=(const ServerList&) = delete;

  // Looks up every name again. Each keeps its addresses until that succeeds.
  void Refresh();
  bool resolving() const;
  // Why names have no address, for people.
  std::vector<std::string> Problems() const;

  // `source` is the address of the server that listed them.
  void SetMembers(std::vector<HostPort> members, const HostPort& source);
  // Whether a new session may stay at `address`, whose server has `listed` these members. The
  // address of a former member may have gone to another store, with which it shares no one else.
  bool IsOfThisStore(const HostPort& address, const std::vector<HostPort>& listed) const;

  // Numeric, with the most promising first.
  std::vector<HostPort> Addresses() const;
  // The host that `address` was found under. That of the URL is preferred.
  std::string NameOf(const HostPort& address) const;
  // Whether `address` is a member's own, and so not a proxy's.
  bool IsMember(const HostPort& address) const;

 private:
  struct Memory;
  struct Name {
    std::vector<std::string> addresses;
    absl::Status problem;
    bool resolving = false;
  };

  static std::shared_ptr<Memory> Recall(const std::string& store);
  void CheckSource();
  void LookUp(const std::string& name);
  void OnLookup(const std::string& name, absl::StatusOr<std::vector<std::string>> found);
  std::vector<HostPort> AddressesOf(const std::vector<HostPort>& hosts) const;

  const std::shared_ptr<EventLoop> loop_;
  const std::vector<HostPort> given_;
  const Resolver resolver_;
  Task on_lookup_;
  // Spreads clients over servers that are equally promising.
  const std::string salt_;
  const std::shared_ptr<Memory> memory_;
  std::map<std::string, Name> names_;
  bool has_listed_ = false;
};

}  // namespace metastore::internal::zk
