#include "backends/zookeeper/wire.h"

#include <endian.h>

#include <cstring>
#include <utility>

namespace metastore::internal::zk::wire {
namespace {

enum class Opcode : std::int32_t {
  kCloseSession = -11,
  kError = -1,
  kGetData = 4,
  kGetAcl = 6,
  kGetChildren = 8,
  kPing = 11,
  kCheck = 13,
  kMulti = 14,
  kRemoveWatches = 18,
  kMultiRead = 22,
  kAuth = 100,
  kSasl = 102,
  kGetAllChildrenNumber = 104,
  kAddWatch = 106,
};

constexpr std::size_t kLengthBytes = 4;

// Builds a frame. Integers are big-endian, and a string has its length in front.
class Encoder {
 public:
  Encoder() : bytes_(kLengthBytes, '\0') {}
  Encoder(Xid xid, Opcode opcode) : Encoder() { Int(xid).Int(static_cast<std::int32_t>(opcode)); }

  Encoder& Bool(bool value) {
    bytes_.push_back(value ? '\1' : '\0');
    return *this;
  }
  Encoder& Int(std::int32_t value) {
    const std::uint32_t big = htobe32(static_cast<std::uint32_t>(value));
    bytes_.append(reinterpret_cast<const char*>(&big), sizeof(big));
    return *this;
  }
  Encoder& ZeroLong() { return Int(0).Int(0); }
  Encoder& String(std::string_view value) {
    Int(static_cast<std::int32_t>(value.size())).bytes_.append(value);
    return *this;
  }
  // What precedes each step of a multi, and what follows the last.
  Encoder& Step(Opcode opcode) {
    return Int(static_cast<std::int32_t>(opcode)).Bool(false).Int(-1);
  }
  Encoder& EndOfSteps() { return Int(-1).Bool(true).Int(-1); }

  std::string Finish() {
    const std::uint32_t length = htobe32(static_cast<std::uint32_t>(bytes_.size() - kLengthBytes));
    std::memcpy(bytes_.data(), &length, sizeof(length));
    return std::move(bytes_);
  }

 private:
  std::string bytes_;
};

// Past the end of its input it gives zeros, and is no longer ok.
class Decoder {
 public:
  explicit Decoder(std::string_view bytes) : rest_(bytes) {}

  bool ok() const { return ok_; }
  std::string_view rest() const { return rest_; }

  std::string_view Take(std::size_t count) {
    ok_ = ok_ && count <= rest_.size();
    if (!ok_) return {};
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }
  bool Bool() { return Raw<std::uint8_t>() != 0; }
  std::int32_t Int() { return static_cast<std::int32_t>(be32toh(Raw<std::uint32_t>())); }
  std::int64_t Long() { return static_cast<std::int64_t>(be64toh(Raw<std::uint64_t>())); }
  // The length of a string or a list. Null, written as -1, reads as empty.
  std::size_t Count() {
    const std::int32_t count = Int();
    return count == -1 ? 0 : static_cast<std::uint32_t>(count);
  }
  std::string_view String() { return Take(Count()); }

 private:
  template <typename Number>
  Number Raw() {
    Number value = 0;
    const std::string_view bytes = Take(sizeof(value));
    if (ok_) std::memcpy(&value, bytes.data(), sizeof(value));
    return value;
  }

  std::string_view rest_;
  bool ok_ = true;
};

NodeStat DecodeStat(Decoder& in) {
  NodeStat stat;
  in.Long();  // czxid
  stat.mzxid = in.Long();
  stat.ctime = in.Long();
  stat.mtime = in.Long();
  stat.version = in.Int();
  stat.cversion = in.Int();
  in.Int();  // aversion
  stat.owner = static_cast<SessionId>(in.Long());
  in.Int();  // dataLength
  stat.children = in.Int();
  in.Long();  // pzxid
  return stat;
}

bool DecodeResult(Decoder& in, Opcode opcode, Node& node) {
  switch (opcode) {
    case Opcode::kGetData: {
      const bool null_value = Decoder(in.rest()).Int() == -1;
      node.data = in.String();
      node.stat = DecodeStat(in);
      node.stat.null_value = null_value;
      return true;
    }
    case Opcode::kGetChildren:
      for (std::size_t left = in.Count(); left > 0 && in.ok(); --left) {
        node.children.emplace_back(in.String());
      }
      return true;
    case Opcode::kError:
      node.code = static_cast<Code>(in.Int());
      return node.code != Code::kOk;
    case Opcode::kCheck:
      return true;
    default:
      return false;
  }
}

std::optional<EventType> ToEventType(std::int32_t type) {
  switch (type) {
    case 1:
      return EventType::kCreated;
    case 2:
      return EventType::kDeleted;
    case 3:
      return EventType::kModified;
    case 4:
      return EventType::kChildrenChanged;
    default:
      return std::nullopt;
  }
}

}  // namespace

std::string EncodeHandshake(std::int32_t timeout_ms) {
  return Encoder()
      .Int(0)      // protocol version
      .ZeroLong()  // last zxid seen
      .Int(timeout_ms)
      .ZeroLong()                     // session: a new one
      .String(std::string(16, '\0'))  // its password
      .Bool(false)                    // a server without a quorum will not do
      .Finish();
}

std::string EncodeDigestAuth(std::string_view user_and_password) {
  return Encoder(kAuthXid, Opcode::kAuth)
      .Int(0)
      .String("digest")
      .String(user_and_password)
      .Finish();
}

std::string EncodeSaslToken(std::string_view token) {
  return Encoder(kSaslXid, Opcode::kSasl).String(token).Finish();
}

std::string EncodePing() { return Encoder(kPingXid, Opcode::kPing).Finish(); }

std::string EncodeClose(Xid xid) { return Encoder(xid, Opcode::kCloseSession).Finish(); }

std::string EncodeBarrier(Xid xid) {
  return Encoder(xid, Opcode::kMulti)
      .Step(Opcode::kCheck)
      .String("/")
      .Int(Op::kAnyVersion)
      .EndOfSteps()
      .Finish();
}

std::string EncodeRead(Xid xid, Query query, std::span<const std::string> paths) {
  const Opcode step = query == Query::kData ? Opcode::kGetData : Opcode::kGetChildren;
  Encoder out(xid, Opcode::kMultiRead);
  for (const std::string& path : paths) out.Step(step).String(path).Bool(false /* no watch */);
  return out.EndOfSteps().Finish();
}

std::string EncodeReadAlone(Xid xid, Query query, std::string_view path) {
  if (query == Query::kDescendants) {
    return Encoder(xid, Opcode::kGetAllChildrenNumber).String(path).Finish();
  }
  return Encoder(xid, Opcode::kGetChildren).String(path).Bool(true /* watch */).Finish();
}

std::string EncodeReadAcl(Xid xid, std::string_view path) {
  return Encoder(xid, Opcode::kGetAcl).String(path).Finish();
}

std::string EncodeWatch(Xid xid, std::string_view path) {
  constexpr std::int32_t kPersistentRecursive = 1;
  return Encoder(xid, Opcode::kAddWatch).String(path).Int(kPersistentRecursive).Finish();
}

std::string EncodeUnwatch(Xid xid, std::string_view path) {
  constexpr std::int32_t kAnyKind = 3;
  return Encoder(xid, Opcode::kRemoveWatches).String(path).Int(kAnyKind).Finish();
}

Framing TakeFrame(std::string_view& input, std::string_view& frame) {
  Decoder in(input);
  const std::size_t length = static_cast<std::uint32_t>(in.Int());
  if (length > kMaxFrameBytes) return Framing::kMalformed;
  frame = in.Take(length);
  if (!in.ok()) return Framing::kPartial;
  input = in.rest();
  return Framing::kComplete;
}

std::optional<Handshake> DecodeHandshake(std::string_view frame) {
  Decoder in(frame);
  Handshake handshake;
  in.Int();  // protocol version
  handshake.timeout_ms = in.Int();
  handshake.session = static_cast<SessionId>(in.Long());
  if (!in.ok() || handshake.timeout_ms <= 0) return std::nullopt;
  return handshake;
}

std::optional<Reply> DecodeReply(std::string_view frame) {
  Decoder in(frame);
  Reply reply;
  reply.xid = in.Int();
  reply.zxid = in.Long();
  reply.code = static_cast<Code>(in.Int());
  reply.body = in.rest();
  if (!in.ok()) return std::nullopt;
  return reply;
}

std::optional<std::string_view> DecodeSaslToken(std::string_view body) {
  Decoder in(body);
  const std::string_view token = in.String();
  return in.ok() ? std::optional(token) : std::nullopt;
}

std::optional<Notification> DecodeNotification(std::string_view body) {
  Decoder in(body);
  Notification notification;
  notification.type = ToEventType(in.Int());
  in.Int();  // connection state
  notification.path = in.String();
  if (!in.ok() || (notification.type && !notification.path.starts_with('/'))) return std::nullopt;
  return notification;
}

std::optional<Node> DecodeReadAlone(Query query, const Reply& reply) {
  Node node;
  node.code = reply.code;
  if (node.code != Code::kOk) return node;
  Decoder in(reply.body);
  if (query == Query::kDescendants) {
    node.descendants = in.Int();
  } else {
    DecodeResult(in, Opcode::kGetChildren, node);
  }
  if (!in.ok() || node.descendants < 0) return std::nullopt;
  return node;
}

std::optional<std::vector<Acl>> DecodeAcl(std::string_view body) {
  Decoder in(body);
  std::vector<Acl> acl;
  for (std::size_t left = in.Count(); left > 0 && in.ok(); --left) {
    Acl& entry = acl.emplace_back();
    entry.permissions = in.Int();
    entry.scheme = in.String();
    entry.id = in.String();
  }
  if (!in.ok()) return std::nullopt;
  return acl;
}

std::optional<std::vector<Node>> DecodeResults(std::string_view body, std::size_t count) {
  Decoder in(body);
  std::vector<Node> nodes;
  nodes.reserve(count);
  while (true) {
    const auto opcode = static_cast<Opcode>(in.Int());
    const bool done = in.Bool();
    in.Int();  // an error, which the result repeats
    if (!in.ok() || done != (nodes.size() == count)) return std::nullopt;
    if (done) return nodes;
    if (!DecodeResult(in, opcode, nodes.emplace_back())) return std::nullopt;
  }
}

}  // namespace metastore::internal::zk::wire
