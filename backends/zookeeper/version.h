// What a server tells without a session, by its four-letter commands.
#pragma once

#include <metastore/future.h>

#include <memory>
#include <string>
#include <string_view>

#include "backends/zookeeper/endpoint.h"

namespace metastore::internal::zk {

// Sends `command` on a connection of its own, under the endpoint's TLS, and gives all that the
// server sends before the connection ends. That is nothing if it cannot be reached.
//   kTimeout: it has not ended after two seconds, or after five with TLS.
Future<std::string> AskServer(std::shared_ptr<EventLoop> loop, Endpoint endpoint,
                              std::string command);

// "3.8.0" from the reply to "srvr". Empty for any other text, such as the server's refusal.
std::string ParseServerVersion(std::string_view reply);

// Whether the reply to "srvr" is that of ClickHouse Keeper, which only speaks the same protocol.
bool IsKeeper(std::string_view reply);

// Sends "srvr", the one command that a server allows by default.
Future<std::string> AskServerVersion(std::shared_ptr<EventLoop> loop, Endpoint endpoint);

// Whether a port that has turned a plain connection away speaks TLS, and nothing else. It sends
// no credential.
Future<bool> TakesOnlyTls(std::shared_ptr<EventLoop> loop, HostPort address);

// Whether a port that has turned a TLS handshake away speaks no TLS. It sends only the first bytes
// of another handshake.
Future<bool> TakesNoTls(std::shared_ptr<EventLoop> loop, HostPort address);

}  // namespace metastore::internal::zk
