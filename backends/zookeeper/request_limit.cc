#include "backends/zookeeper/request_limit.h"

#include <algorithm>
#include <utility>

#include "backends/zookeeper/side_connection.h"

namespace metastore::internal::zk {
namespace {

// What a read of one path holds besides the path.
constexpr std::size_t kReadFraming = 31;
// Until a size is refused, each try is for this many times the need, so two or three are enough.
constexpr std::size_t kHeadroom = 12;
constexpr Duration kLongestTry = std::chrono::seconds(2);

}  // namespace

std::size_t RequestLimit::budget() const {
  return refused_ ? std::min(std::max(taken_, *refused_ / 2), kBatchBytes) : kBatchBytes;
}

Future<bool> RequestLimit::Admits(std::size_t bytes) {
  const auto self = shared_from_this();
  if (bytes <= taken_) co_return true;
  (void)co_await trials_.Enter();
  absl::Status narrowed;
  while (narrowed.ok() && bytes > taken_ && (!refused_ || bytes < *refused_)) {
    const bool exact = refused_ || bytes > kLargestRequest;
    const std::size_t size = exact ? bytes : std::min(kHeadroom * bytes, kLargestRequest);
    narrowed = co_await Narrow(size);
  }
  trials_.Leave();
  METASTORE_CO_CHECK(narrowed);
  co_return bytes <= taken_;
}

// A connection can break for any reason. The size is to blame only if that happens twice, and the
// server is still there afterwards.
Future<void> RequestLimit::Narrow(std::size_t bytes) {
  for (int tries = 0; tries < 2; ++tries) {
    const Result<bool> hung_up = co_await HangsUpOn(bytes);
    if (!*hung_up) {
      taken_ = bytes;
      co_return absl::OkStatus();
    }
  }
  const absl::Status alive = co_await connection_->Barrier();
  if (alive.ok()) refused_ = bytes;
  co_return alive;
}

Future<bool> RequestLimit::HangsUpOn(std::size_t bytes) {
  SideConnection trial(loop_);
  Timer deadline(loop_);
  deadline.After(kLongestTry, [&] { trial.Close(); });
  const absl::Status opened =
      co_await trial.Open(connection_->endpoint(), connection_->granted_timeout());
  if (!opened.ok()) co_return false;
  const std::string path = '/' + std::string(bytes - kReadFraming - 1, '.');
  (void)co_await trial.Read(Query::kData, std::span(&path, 1));
  const bool hung_up = trial.hung_up();
  (co_await trial.Finish()).IgnoreError();
  co_return hung_up;
}

}  // namespace metastore::internal::zk
