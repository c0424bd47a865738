// A server's release, which only its four-letter commands tell.
#pragma once

#include <metastore/future.h>
#include <metastore/url.h>

#include <memory>
#include <string>
#include <string_view>

namespace metastore::internal::zk {

// "3.8.0" from the reply to "srvr". Empty for any other text, such as the server's refusal.
std::string ParseServerVersion(std::string_view reply);

// Sends "srvr", the one command that a server allows by default, on a connection of its own.
// `address` is numeric. It gives up after two seconds.
Future<std::string> AskServerVersion(std::shared_ptr<EventLoop> loop, HostPort address);

}  // namespace metastore::internal::zk
