#include <google/protobuf/wrappers.pb.h>
#include <gtest/gtest.h>
#include <metastore/cache.h>
#include <metastore/json_serializer.h>

#include <string>

namespace metastore {
namespace {

struct Topic {
  std::string owner;
  int partitions = 0;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Topic, owner, partitions)

using TopicJson = JsonSerializer<Topic>;
using AnyJson = JsonSerializer<nlohmann::json>;
using Message = google::protobuf::Int64Value;

TEST(JsonSerializerTest, CarriesAStructThroughACache) {
  const Store store = Connect("memory:json").Get().value();
  const auto cache = Cache<Topic, TopicJson>::Open(store, "/topics").Get().value();

  ASSERT_TRUE(cache.Put("/topics/orders", Topic{"ann", 3}).Get().ok());

  EXPECT_EQ(store.Get("/topics/orders").Get().value()->value, R"({"owner":"ann","partitions":3})");
  EXPECT_EQ(cache.Get("/topics/orders").Get().value()->value.partitions, 3);
}

TEST(JsonSerializerTest, RefusesWhatDoesNotFitTheType) {
  for (const char* bytes : {"", "{", "[]", R"({"owner":7,"partitions":3})"}) {
    EXPECT_EQ(ErrorOf(TopicJson::Decode(bytes)), Error::kCorrupt) << bytes;
  }
  EXPECT_EQ(ErrorOf(TopicJson::Encode(Topic{"\xff", 1})), Error::kInvalidArgument);
}

TEST(JsonSerializerTest, RefusesDeepNestingButNotBracketsInStrings) {
  const std::string deep = std::string(400'000, '[') + std::string(400'000, ']');
  EXPECT_EQ(ErrorOf(AnyJson::Decode(deep)), Error::kCorrupt);

  EXPECT_EQ(AnyJson::Decode(R"(["\")" + deep + R"("])").value().at(0), '"' + deep);
}

TEST(ProtobufSerializerTest, ReadsWhatItWroteAndRefusesTheRest) {
  Message message;
  message.set_value(300);

  const std::string bytes = ProtobufSerializer<Message>::Encode(message).value();

  EXPECT_EQ(bytes, "\x08\xAC\x02");
  EXPECT_EQ(ProtobufSerializer<Message>::Decode(bytes).value().value(), 300);
  EXPECT_EQ(ErrorOf(ProtobufSerializer<Message>::Decode("\x08\xAC")), Error::kCorrupt);
}

}  // namespace
}  // namespace metastore
