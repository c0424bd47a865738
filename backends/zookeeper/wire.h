// The bytes of the few messages that the side connection exchanges. Pure functions: a decoder
// takes any input, and allocates no more than a small multiple of its length.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "backends/zookeeper/protocol.h"

namespace metastore::internal::zk::wire {

// Names a request in its reply. Negative ones are reserved.
using Xid = std::int32_t;
inline constexpr Xid kEventXid = -1;
inline constexpr Xid kPingXid = -2;
inline constexpr Xid kAuthXid = -4;
// Of a SASL token, which is sent before any numbered request.
inline constexpr Xid kSaslXid = 0;

inline constexpr std::size_t kMaxFrameBytes = std::size_t{1} << 30;

// Each gives one frame, with its length in front.
std::string EncodeHandshake(std::int32_t timeout_ms);
std::string EncodeDigestAuth(std::string_view user_and_password);
std::string EncodeSaslToken(std::string_view token);
std::string EncodePing();
std::string EncodeClose(Xid xid);
// A transaction that checks the root and changes nothing.
std::string EncodeBarrier(Xid xid);
// For Query::kData and kChildren. The server ignores a watch in such a request.
std::string EncodeRead(Xid xid, Query query, std::span<const std::string> paths);
// For the other queries.
std::string EncodeReadAlone(Xid xid, Query query, std::string_view path);
std::string EncodeReadAcl(Xid xid, std::string_view path);
// A persistent, recursive watch.
std::string EncodeWatch(Xid xid, std::string_view path);
std::string EncodeUnwatch(Xid xid, std::string_view path);

enum class Framing { kComplete, kPartial, kMalformed };
// If `input` starts with a whole frame, removes it, and points `frame` at what follows its length.
Framing TakeFrame(std::string_view& input, std::string_view& frame);

struct Handshake {
  std::int32_t timeout_ms = 0;
  SessionId session = 0;
};

struct Reply {
  Xid xid = 0;
  // Of the last transaction that the server has applied. Not every reply has it.
  std::int64_t zxid = 0;
  Code code = Code::kOk;
  std::string_view body;
};

struct Notification {
  // None for a kind of notification that is no change to a record.
  std::optional<EventType> type;
  std::string_view path;
};

// Each gives nullopt for malformed input.
std::optional<Handshake> DecodeHandshake(std::string_view frame);
std::optional<Reply> DecodeReply(std::string_view frame);
std::optional<std::string_view> DecodeSaslToken(std::string_view body);
std::optional<Notification> DecodeNotification(std::string_view body);
std::optional<Node> DecodeReadAlone(Query query, const Reply& reply);
std::optional<std::vector<Acl>> DecodeAcl(std::string_view body);
// The reply to a read or a barrier, which must have exactly `count` results.
std::optional<std::vector<Node>> DecodeResults(std::string_view body, std::size_t count);

}  // namespace metastore::internal::zk::wire
