// The records of Pulsar 5.0.1's scalable topics and their transactions.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace metastore::internal::pulsar {

// The only release whose layouts have been compared with those of a broker on Oxia.
inline constexpr std::string_view kKnownRelease = "5.0.1";

// Every broker draws a number here when it starts.
inline constexpr const char* kProducerNames = "/counters/producer-name";
inline constexpr const char* kTopics = "/topics";
// One header for each transaction, which holds its state.
inline constexpr const char* kHeaders = "/txn/id";
// One record for each send or acknowledgement whose transaction's end is not yet applied.
inline constexpr const char* kOperations = "/txn/op";
// A stream of sequence keys for each segment, and for each subscription to one. A new key tells the
// broker that serves it to look whether its open transactions have ended.
inline constexpr const char* kSegmentEvents = "/txn/segment-events";
inline constexpr const char* kSubscriptionEvents = "/txn/subscription-events";
// Follows a stream's name in a key that the bridge adds. It sorts after Pulsar's own numbers.
inline constexpr std::string_view kWakeUpMark = "-~";
// An ephemeral record of the source, which a running bridge holds.
inline constexpr const char* kBridgePath = "/.metastore/bridge";

// Whether `path` is that of a topic itself: /topics/TENANT/NAMESPACE/TOPIC.
bool IsTopic(std::string_view path);

bool IsOpenTransaction(std::string_view header);

// The path of the stream that tells when this operation's transaction ends. Nullopt if `operation`
// has an unknown form.
std::optional<std::string> EventStreamOf(std::string_view operation);

}  // namespace metastore::internal::pulsar
