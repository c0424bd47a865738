// The parts of the ZooKeeper backend that need no server.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <functional>
#include <map>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "backends/zookeeper/batch.h"
#include "backends/zookeeper/syntax.h"
#include "backends/zookeeper/version.h"
#include "backends/zookeeper/wire.h"
#include "core/path.h"

namespace metastore::internal::zk {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;
using Random = std::mt19937_64;

// The server's side of the encoding.
void Put(std::string& out, std::uint64_t value, int size) {
  while (size-- > 0) out.push_back(static_cast<char>(value >> (8 * size)));
}

void PutString(std::string& out, std::string_view text) {
  Put(out, text.size(), 4);
  out += text;
}

std::string EncodeResults(const std::vector<Node>& nodes) {
  std::string out;
  const auto header = [&](int type, bool done) {
    Put(out, type, 4);
    Put(out, done, 1);
    Put(out, 0, 4);
  };
  for (const Node& node : nodes) {
    if (node.code != Code::kOk) {
      header(-1, false);
      Put(out, static_cast<int>(node.code), 4);
    } else if (!node.children.empty()) {
      header(8, false);
      Put(out, node.children.size(), 4);
      for (const std::string& name : node.children) PutString(out, name);
    } else {
      header(4, false);
      PutString(out, node.data);
      const NodeStat& stat = node.stat;
      const std::pair<std::uint64_t, int> fields[] = {{1, 8},
                                                      {stat.mzxid, 8},
                                                      {stat.ctime, 8},
                                                      {stat.mtime, 8},
                                                      {stat.version, 4},
                                                      {stat.cversion, 4},
                                                      {4, 4},
                                                      {stat.owner, 8},
                                                      {5, 4},
                                                      {stat.children, 4},
                                                      {6, 8}};
      for (const auto& [value, size] : fields) Put(out, value, size);
    }
  }
  header(-1, true);
  return out;
}

std::string RandomBytes(Random& random, std::size_t most) {
  std::string bytes(random() % (most + 1), '\0');
  for (char& byte : bytes) byte = static_cast<char>(random());
  return bytes;
}

std::vector<Node> RandomNodes(Random& random) {
  std::vector<Node> nodes(random() % 6);
  for (Node& node : nodes) {
    const auto word = [&] { return static_cast<std::int32_t>(random()); };
    switch (random() % 3) {
      case 0:
        node.code = random() % 2 ? Code::kNoNode : Code::kNoAuth;
        break;
      case 1:
        node.children.resize(1 + random() % 4);
        for (std::string& name : node.children) name = RandomBytes(random, 8);
        break;
      default:
        node.data = RandomBytes(random, 40);
        node.stat = {static_cast<std::int64_t>(random()), word(), word(), word(), random()};
        node.stat.ctime = word();
        node.stat.mtime = word();
    }
  }
  return nodes;
}

TEST(ServerVersion, IsTheNumberInTheReplyOrNothing) {
  EXPECT_EQ(ParseServerVersion("Zookeeper version: 3.8.0-5a02a05, built on 2022\nMode:"), "3.8.0");
  EXPECT_EQ(ParseServerVersion("srvr is not executed because it is not in the whitelist."), "");
}

TEST(Wire, ResultsDecodeToWhatWasEncodedAndNoPartOfThemDecodes) {
  for (int seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const std::vector<Node> nodes = RandomNodes(random);
    const std::string body = EncodeResults(nodes);
    ASSERT_EQ(wire::DecodeResults(body, nodes.size()), nodes);
    ASSERT_FALSE(wire::DecodeResults(body, nodes.size() + 1));
    ASSERT_TRUE(nodes.empty() || !wire::DecodeResults(body, nodes.size() - 1));
    for (std::size_t size = 0; size < body.size(); ++size) {
      ASSERT_FALSE(wire::DecodeResults(body.substr(0, size), nodes.size())) << size;
    }
  }
}

TEST(Wire, DamagedInputNeverYieldsMoreThanItHolds) {
  for (int seed = 0; seed < 5000; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const std::vector<Node> nodes = RandomNodes(random);
    std::string input = EncodeResults(nodes);
    for (int edits = 1 + random() % 3; edits > 0; --edits) {
      const std::string damage = random() % 2 ? RandomBytes(random, 5) : "\x7f\xff\xff\xff";
      input.replace(random() % (input.size() + 1), random() % 5, damage);
    }

    std::size_t held = 0;
    for (const Node& node :
         wire::DecodeResults(input, nodes.size()).value_or(std::vector<Node>())) {
      held += node.data.size();
      for (const std::string& name : node.children) held += 4 + name.size();
    }
    ASSERT_LE(held, input.size());
    if (const auto reply = wire::DecodeReply(input)) {
      ASSERT_EQ(reply->body, input.substr(16));
    }
    if (const auto event = wire::DecodeNotification(input); event && event->type) {
      ASSERT_TRUE(event->path.starts_with('/'));
    }
    if (const auto handshake = wire::DecodeHandshake(input)) {
      ASSERT_GT(handshake->timeout_ms, 0);
    }
  }
}

TEST(Wire, FramesComeOutWholeHoweverTheStreamIsCut) {
  for (int seed = 0; seed < 200; ++seed) {
    Random random(seed);
    std::vector<std::string> sent(random() % 8);
    std::string stream;
    for (std::string& frame : sent) PutString(stream, frame = RandomBytes(random, 30));

    std::vector<std::string> received;
    std::size_t taken = 0;
    for (std::size_t arrived = 0; arrived < stream.size();) {
      arrived = std::min(stream.size(), arrived + random() % 9);
      std::string_view unread = std::string_view(stream).substr(taken, arrived - taken);
      for (std::string_view frame; wire::TakeFrame(unread, frame) == wire::Framing::kComplete;) {
        received.emplace_back(frame);
      }
      taken = arrived - unread.size();
    }
    ASSERT_EQ(received, sent) << seed;
  }
}

TEST(Wire, AnotherProtocolIsNotWaitedFor) {
  std::string_view input = "HTTP/1.1 400 Bad Request";
  std::string_view frame;
  EXPECT_EQ(wire::TakeFrame(input, frame), wire::Framing::kMalformed);
}

Credentials Login(std::string acl) {
  Credentials credentials;
  credentials.username = "app";
  credentials.password = "secret";
  credentials.acl = std::move(acl);
  return credentials;
}

TEST(Syntax, AnAclIsReadAsPeopleWriteIt) {
  EXPECT_THAT(ToAccess(Login(" Auth::CDRWA , digest:bob:aGFzaA==:rw,ip:10.0.0.0/8:r,"))->acl,
              ElementsAre(Acl{"auth", "", 31}, Acl{"digest", "bob:aGFzaA==", 3},
                          Acl{"ip", "10.0.0.0/8", 1}));
  EXPECT_THAT(ToAccess(Login(""))->acl, ElementsAre(Acl{"auth", "", 31}));
  EXPECT_TRUE(IsOpen(ToAccess(Credentials())->acl));
}

TEST(Syntax, CredentialsThatCannotWorkAreRefusedWithoutRepeatingThem) {
  std::vector<Credentials> bad = {Login("world:r"), Login("digest:bob:secret:x"), Login("auth::"),
                                  Login("ip:" + std::string(9000, '1') + ":r")};
  bad.emplace_back(Login("")).token = "secret";
  bad.emplace_back(Login("")).cert_file = "app.pem";
  bad.emplace_back(Login("")).username = "";
  bad.emplace_back().acl = "auth::r";
  for (const Credentials& credentials : bad) {
    EXPECT_EQ(ErrorOf(ToAccess(credentials)), Error::kInvalidArgument) << credentials.acl;
    EXPECT_THAT(MessageOf(ToAccess(credentials).status()), Not(HasSubstr("secret")));
  }
}

TEST(Syntax, AConfigurationGivesEachServersAddresses) {
  const auto ensemble = ParseEnsemble(
      "server.10=[fd00::1]:2888:3888:observer;[0:0:0:0:0:0:0:0]:2181\r\n"
      "server.2=b:2888:3888|b2:2888:3888:participant;0.0.0.0:2182\n"
      "server.3=c:2888:3888:participant\n"
      "server.1=a:2888:3888:participant;front:2181\n"
      "group.1=1:2:3\nversion=10000000a");
  ASSERT_TRUE(ensemble.ok()) << ensemble.status();
  EXPECT_EQ(ensemble->version, 0x10000000a);
  EXPECT_THAT(ensemble->servers,
              ElementsAre(EnsembleServer{1, "a:2888:3888", "front:2181", false},
                          EnsembleServer{2, "b:2888:3888|b2:2888:3888", "b:2182", false},
                          EnsembleServer{3, "c:2888:3888", "", false},
                          EnsembleServer{10, "[fd00::1]:2888:3888", "[fd00::1]:2181", true}));
  EXPECT_THAT(ClientAddresses(*ensemble, {"192.0.2.1", 2181}),
              ElementsAre(HostPort{"front", 2181}, HostPort{"b", 2182}, HostPort{"fd00::1", 2181}));
}

TEST(Syntax, ARemoteServersLoopbackIsNotTakenForOurs) {
  for (const std::string host :
       {"localhost", "LocalHost.", "localhost.localdomain", "127.0.1.1", "[::1]",
        "[0:0:0:0:0:0:0:1]", "[::ffff:127.0.0.1]", "0.0.0.0", "[::]"}) {
    SCOPED_TRACE(host);
    const auto ensemble =
        ParseEnsemble("server.1=" + host + ":2888:3888;2181\nserver.2=127.example:2888:3888;2182");
    ASSERT_TRUE(ensemble.ok()) << ensemble.status();
    EXPECT_THAT(ClientAddresses(*ensemble, {"192.0.2.1", 2181}),
                ElementsAre(HostPort{"127.example", 2182}));
    EXPECT_EQ(ClientAddresses(*ensemble, {"127.0.0.1", 2181}).size(), 2U);
  }
}

TEST(Syntax, AServerNeedsAnIdAndItsPorts) {
  EXPECT_EQ(ParseServer(" Server.4 = Host:2888:3888 ; 2181 ")->client_address, "host:2181");
  for (const char* line : {"", "host:2888:3888;2181", "4=host:2888;2181", "4=:2888:3888;2181",
                           "-4=h:1:2;3", "4=h:1:2;99999", "4=h:1:2;3,5=g:1:2;3"}) {
    EXPECT_EQ(ErrorOf(ParseServer(line)), Error::kInvalidArgument) << line;
  }
}

TEST(Protocol, ASequenceIsReadFromACounterThatHasWrapped) {
  EXPECT_EQ(NextSequenceOf({.cversion = -1, .children = 1}), 0);  // a new server's root
  EXPECT_EQ(NextSequenceOf({.cversion = -5, .children = 1}), 2'147'483'646);
}

constexpr SessionId kSelf = 7;

// ZooKeeper's rules for transactions, on a map.
class Tree {
 public:
  std::map<std::string, NodeStat> nodes = {{"/", {}}, {"/stamp", {}}};
  int transactions = 0;
  bool may_create = true;
  bool expect_absent = false;

  Verdict Commit(const std::vector<Op>& ops) {
    ++transactions;
    const auto before = nodes;
    Verdict verdict;
    std::size_t bytes = 0;
    for (const Op& op : ops) bytes += op.bytes();
    EXPECT_LT(bytes, std::size_t{1} << 20);
    for (const Op& op : ops) {
      verdict.code = Apply(op, verdict.results.emplace_back().stat);
      if (verdict.code != Code::kOk) break;
      ++verdict.culprit;
    }
    if (verdict.code != Code::kOk) nodes = before;
    return verdict;
  }

  std::vector<Error> Run(const std::vector<Write>& writes) {
    std::vector<const Write*> kept;
    kept.reserve(writes.size());
    for (const Write& write : writes) kept.push_back(&write);
    Batch batch(kept, Chroot(""), {kSelf, 0, "/stamp", expect_absent});
    for (int round = 0; !batch.done(); ++round) {
      if (round > 10'000) throw std::runtime_error("the batch goes round in circles");
      const std::vector<std::string> paths = batch.Questions();
      std::vector<Node> answers(paths.size());
      for (std::size_t i = 0; i < paths.size(); ++i) {
        answers[i].code = nodes.contains(paths[i]) ? Code::kOk : Code::kNoNode;
        if (nodes.contains(paths[i])) answers[i].stat = nodes[paths[i]];
      }
      batch.Learn(paths, answers);
      if (before_commit) std::exchange(before_commit, nullptr)();
      if (!batch.done()) batch.Digest(Commit(batch.Plan(kBatchBytes)));
    }
    std::vector<Error> outcomes;
    for (const auto& result : batch.TakeResults()) outcomes.push_back(ErrorOf(result));
    return outcomes;
  }

  std::function<void()> before_commit;

 private:
  Code Apply(const Op& op, NodeStat& stat) {
    const auto node = nodes.find(op.path);
    const auto parent = nodes.find(std::string(ParentOf(op.path)));
    if (op.kind == Op::Kind::kCreate) {
      if (parent == nodes.end()) return Code::kNoNode;
      if (!may_create) return Code::kNoAuth;
      if (node != nodes.end()) return Code::kNodeExists;
      if (parent->second.owner != 0) return Code::kNoChildrenForEphemerals;
      ++parent->second.children;
      stat = nodes[op.path] = {.mzxid = transactions, .owner = op.ephemeral ? kSelf : 0};
      return Code::kOk;
    }
    if (node == nodes.end()) return Code::kNoNode;
    if (op.version != -1 && op.version != node->second.version) return Code::kBadVersion;
    if (op.kind == Op::Kind::kSet) {
      ++node->second.version;
      stat = node->second;
    } else if (op.kind == Op::Kind::kDelete) {
      if (node->second.children > 0) return Code::kNotEmpty;
      --parent->second.children;
      nodes.erase(node);
    }
    return Code::kOk;
  }
};

std::vector<Write> Puts(int count) {
  std::vector<Write> writes;
  for (int i = 0; i < count; ++i) {
    writes.push_back(Write::Put("/p" + std::to_string(i % 50) + "/q/" + std::to_string(i), "v"));
  }
  return writes;
}

TEST(Batch, AThousandNewRecordsWithMissingParentsTakeTwoTransactions) {
  Tree tree;
  EXPECT_EQ(tree.Run(Puts(1000)), std::vector(1000, Error::kNone));
  EXPECT_EQ(tree.transactions, 2);
}

TEST(Batch, AHundredConflictsCostOneMoreTransaction) {
  Tree tree;
  tree.Run(Puts(1000));
  std::vector<Write> writes = Puts(1000);
  std::vector<Error> expected;
  for (int i = 0; i < 1000; ++i) {
    writes[i].if_version = Version(i % 10 == 3 ? 5 : 0);
    expected.push_back(i % 10 == 3 ? Error::kBadVersion : Error::kNone);
  }
  tree.transactions = 0;
  EXPECT_EQ(tree.Run(writes), expected);
  EXPECT_EQ(tree.transactions, 2);
}

TEST(Batch, TheDeepestPathGetsItsParentsInRequestsThatFit) {
  std::string path;
  while (path.size() < kMaxPathBytes) path += "/a";
  Tree tree;
  EXPECT_THAT(tree.Run({Write::Put(path, std::string(kMaxValueBytes, 'v'))}),
              ElementsAre(Error::kNone));
  EXPECT_TRUE(tree.nodes.contains(path));
  EXPECT_LT(tree.transactions, 10);
}

TEST(Batch, AnOverwriteNeedsNoRightToCreate) {
  Tree tree;
  Write ephemeral = Write::Put("/mine", "");
  ephemeral.ephemeral = true;
  const std::vector<Write> writes = {Write::Put("/old", ""), ephemeral, Write::Put("/new", "")};
  tree.Run({writes[0], writes[1]});
  tree.may_create = false;
  tree.expect_absent = true;
  EXPECT_THAT(tree.Run(writes), ElementsAre(Error::kNone, Error::kNone, Error::kPermissionDenied));
}

TEST(Batch, NoVersionActsAsTheServersWildcard) {
  Tree tree;
  tree.Run({Write::Put("/a", "")});
  Write write = Write::Put("/a", "");
  for (const std::int64_t number : {-1LL, 0xffffffffLL, 1LL << 32}) {
    write.if_version = Version(number);
    EXPECT_THAT(tree.Run({write}), ElementsAre(Error::kBadVersion)) << number;
  }
  tree.nodes["/a"].version = -1;
  write.if_version = ToVersion(-1);
  Write guarded = Write::Put("/b", "");
  guarded.guard = Guard{"/a", write.if_version};
  EXPECT_THAT(tree.Run({write, guarded}), ElementsAre(Error::kUnsupported, Error::kUnsupported));
  EXPECT_THAT(tree.Run({Write::Put("/a", "")}), ElementsAre(Error::kNone));
}

TEST(Batch, AnEphemeralPutEndsUpOursEvenIfTheRecordIsSwappedAfterItWasRead) {
  Tree tree;
  Write write = Write::Put("/a", "");
  write.ephemeral = true;
  tree.Run({write});
  write.if_version = Version(0);
  tree.before_commit = [&] { tree.nodes["/a"].owner = kSelf + 1; };
  EXPECT_THAT(tree.Run({write}), ElementsAre(Error::kNone));
  EXPECT_EQ(tree.nodes["/a"].owner, kSelf);
}

// A few writes to distinct paths that are each other's parents, children and guards.
std::vector<Write> TangledWrites(Random& random) {
  std::vector<std::string> paths = {"/a", "/a/b", "/a/b/c", "/a/d", "/e", "/e/f"};
  std::shuffle(paths.begin(), paths.end(), random);
  std::vector<Write> writes;
  for (std::size_t i = 0, count = 1 + random() % 4; i < count; ++i) {
    Write write = random() % 3 == 0 ? Write::Delete(paths[i]) : Write::Put(paths[i], "");
    write.ephemeral = !write.remove && random() % 4 == 0;
    if (random() % 3 == 0) write.if_version = Version(random() % 2);
    write.if_absent = !write.remove && !write.if_version && random() % 3 == 0;
    if (random() % 3 == 0) write.guard = Guard{paths[random() % paths.size()], std::nullopt};
    writes.push_back(std::move(write));
  }
  return writes;
}

// Whether the writes, sent alone in some order, have these outcomes and leave these records.
bool SomeOrderExplains(const Tree& before, const std::vector<Write>& writes,
                       const std::vector<Error>& outcomes, const Tree& after) {
  const auto alike = [](const auto& a, const auto& b) {
    return a.first == b.first && a.second.owner == b.second.owner &&
           (a.first == "/stamp" || a.second.version == b.second.version);
  };
  std::vector<std::size_t> order(writes.size());
  std::iota(order.begin(), order.end(), 0);
  do {
    Tree tree = before;
    const auto agrees = [&](std::size_t i) { return tree.Run({writes[i]})[0] == outcomes[i]; };
    if (std::all_of(order.begin(), order.end(), agrees) &&
        std::equal(tree.nodes.begin(), tree.nodes.end(), after.nodes.begin(), after.nodes.end(),
                   alike)) {
      return true;
    }
  } while (std::next_permutation(order.begin(), order.end()));
  return false;
}

TEST(Batch, ActsAsItsWritesWouldOneAtATimeInSomeOrder) {
  for (int seed = 0; seed < 150; ++seed) {
    Random random(seed);
    Tree tree;
    for (int round = 0; round < 20; ++round) {
      const Tree before = tree;
      const std::vector<Write> writes = TangledWrites(random);
      const std::vector<Error> outcomes = tree.Run(writes);
      ASSERT_TRUE(SomeOrderExplains(before, writes, outcomes, tree))
          << "seed " << seed << ", round " << round;
    }
  }
}

}  // namespace
}  // namespace metastore::internal::zk
