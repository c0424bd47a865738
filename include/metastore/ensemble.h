// Reads and changes which servers make up a ZooKeeper ensemble. Open stores follow such a change
// by themselves, unless their URL has "?follow_ensemble=false".
//
// These calls are thread-safe. Each opens a session of its own, and blocks for up to
// Options::timeout. Any of them can fail with:
//   kInvalidArgument: the URL is malformed, or is not ZooKeeper's.
//   kUnsupported:     the server is standalone, or the library was built without ZooKeeper.
//   kUnavailable:     no server answered, and nothing was changed.
// A change can also fail with:
//   kUnsupported:      the servers run without "reconfigEnabled=true".
//   kPermissionDenied: the credentials may not write "/zookeeper/config".
//   kBadVersion:       another change came first.
//   kUnavailable:      too few of the new members are running to form a quorum.
//   kOutcomeUnknown:   the change may have been made; read the ensemble to find out.
#pragma once

#include <metastore/error.h>
#include <metastore/options.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace metastore {

struct EnsembleServer {
  std::int64_t id = 0;
  // Where the other servers reach it: "host:quorum_port:election_port".
  std::string peer_address;
  // Where clients reach it: "host:port". Empty if the configuration does not say.
  std::string client_address;
  // It serves clients, but does not vote.
  bool observer = false;

  friend bool operator==(const EnsembleServer&, const EnsembleServer&) = default;
};

struct Ensemble {
  // In order of id.
  std::vector<EnsembleServer> servers;
  // Larger after each change. ZooKeeper's own tools print it in hexadecimal.
  std::int64_t version = 0;
};

absl::StatusOr<Ensemble> ReadEnsemble(std::string_view url, const Options& options = Options());

// Adds servers in one step, and gives the ensemble that results. Start them first. Each is written
// as in ZooKeeper's configuration, and replaces any member with its id:
//
//   server.4=host:2888:3888;2181      or      4=host:2888:3888:observer;host:2181
absl::StatusOr<Ensemble> AddToEnsemble(std::string_view url,
                                       const std::vector<std::string>& servers,
                                       const Options& options = Options());

// Removes servers in one step, and gives the ensemble that results. They run on until stopped.
//   kNotFound: one of them is not a member.
absl::StatusOr<Ensemble> RemoveFromEnsemble(std::string_view url,
                                            const std::vector<std::int64_t>& ids,
                                            const Options& options = Options());

}  // namespace metastore
