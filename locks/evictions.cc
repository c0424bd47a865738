#include "locks/evictions.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/json.h"
#include "core/path.h"

namespace metastore::internal {
namespace {

constexpr std::int64_t kEvictionsFormat = 1;
constexpr std::string_view kEvictionsPrefix = "evict-";

std::int64_t UnixSeconds(std::chrono::system_clock::time_point time) {
  return std::chrono::floor<std::chrono::seconds>(time.time_since_epoch()).count();
}

bool IsStale(std::string_view requests) {
  const Json json = Json::Parse(requests).value_or(Json());
  const std::optional<std::int64_t> written = json["at"].AsInteger();
  return json["format"].AsInteger() == kEvictionsFormat && written &&
         *written < UnixSeconds(std::chrono::system_clock::now() - kEvictionRequestLife);
}

}  // namespace

std::string EvictionsPath(std::string_view identity) {
  return fmt::format("{}/{}{}", kPrivateRoot, kEvictionsPrefix, identity);
}

std::optional<std::vector<EvictionRequest>> ParseEvictions(std::string_view value) {
  const Json json = Json::Parse(value).value_or(Json());
  if (json["format"].AsInteger() != kEvictionsFormat) return std::nullopt;
  std::vector<EvictionRequest> requests;
  for (const Json& each : json["requests"].elements()) {
    EvictionRequest& request = requests.emplace_back();
    request.lock = each["lock"].AsString().value_or("");
    request.record = each["record"].AsString().value_or("");
    request.revision = each["revision"].AsInteger().value_or(0);
    request.by = each["by"].AsString().value_or("");
  }
  return requests;
}

std::string SerializeEvictions(const std::vector<EvictionRequest>& requests) {
  Json list = Json::Array();
  for (const EvictionRequest& request : requests) {
    Json each = Json::Object().Set("lock", request.lock).Set("record", request.record);
    list.Append(each.Set("revision", request.revision).Set("by", request.by));
  }
  Json json = Json::Object().Set("format", kEvictionsFormat).Set("requests", std::move(list));
  return json.Set("at", UnixSeconds(std::chrono::system_clock::now())).Dump();
}

Future<void> SweepEvictions(std::shared_ptr<StoreCore> core) {
  const std::string parent(kPrivateRoot);
  const auto names = co_await core->Children(parent);
  METASTORE_CO_CHECK(names);
  for (const std::string& name : *names) {
    if (!name.starts_with(kEvictionsPrefix)) continue;
    const std::string path = JoinPath(parent, name);
    const auto record = co_await core->Get(path, {.fresh = true});
    if (ErrorOf(record) == Error::kPermissionDenied) continue;
    METASTORE_CO_CHECK(record);
    if (!*record || !IsStale((*record)->value)) continue;
    WriteCall call(Write::Delete(path));
    call.write.if_version = (*record)->stat.version;
    (void)co_await core->Submit(std::move(call));
  }
  co_return absl::OkStatus();
}

void Evictions::Listen() {
  if (watch_ || core_.closed()) return;
  const auto recheck = [weak = weak_from_this()](const auto& /*cause*/) {
    if (const auto self = weak.lock()) self->Recheck();
  };
  Promise<void> armed;
  armed.future().OnReady(recheck);
  watch_ = core_.Watch(EvictionsPath(core_.client().identity), recheck, std::move(armed));
}

void Evictions::StopListening() {
  watch_.reset();
  requests_.clear();
  unacknowledged_.reset();
}

// If the delete fails, the next read finds the requests again.
void Evictions::AcknowledgeIfDone() {
  if (!unacknowledged_ || std::ranges::any_of(requests_, std::cref(outstanding_))) return;
  WriteCall call(Write::Delete(EvictionsPath(core_.client().identity)));
  call.write.if_version = std::exchange(unacknowledged_, std::nullopt);
  acknowledgement_ = core_.Submit(std::move(call));
}

Future<void> Evictions::Flush() {
  std::optional<Future<Written>> sent = std::exchange(acknowledgement_, std::nullopt);
  if (!sent) co_return absl::OkStatus();
  Future<Written>& answer = *sent;
  (void)co_await answer;
  co_return absl::OkStatus();
}

void Evictions::Recheck() {
  if (!watch_) return;
  dirty_ = true;
  if (!reading_) ReadWhileDirty();
}

Future<void> Evictions::CatchUp(std::shared_ptr<const Tenure> tenure) {
  if (!watch_ || read_in_ == tenure) return Succeeded();
  Future<void> read = awaiting_read_.Add();
  if (!reading_) Recheck();
  return read;
}

const EvictionRequest* Evictions::Find(std::string_view record, Token first_token) const {
  // No other handle ever has the name of a queue's entry, so there the token says nothing more.
  const auto found = std::ranges::find_if(requests_, [&](const EvictionRequest& request) {
    return request.record == record && (record != request.lock || first_token <= request.revision);
  });
  return found == requests_.end() ? nullptr : &*found;
}

Background Evictions::ReadWhileDirty() {
  const auto self = shared_from_this();
  const auto core = core_.shared_from_this();
  reading_ = true;
  Backoff backoff(kRequestRetry);
  while (watch_ && std::exchange(dirty_, false)) {
    const std::shared_ptr<const Tenure> tenure = core->tenure();
    const absl::Status status = co_await Read();
    if (IsTransient(status) || ErrorOf(status) == Error::kTimeout) {
      dirty_ = true;
      (void)co_await core->Sleep(backoff.Next(*core->loop()));
    } else if (tenure != core->tenure()) {
      dirty_ = true;
    } else {
      // A refusal counts too: a client that may not read its requests must still heal its locks.
      const bool refused = ErrorOf(status) == Error::kPermissionDenied;
      if (!std::exchange(refused_, refused) && refused) {
        core->log().Warn(
            fmt::format("cannot read the requests to evict this client, so it keeps its locks: {}",
                        MessageOf(status)));
      }
      read_in_ = tenure;
      awaiting_read_.Complete();
    }
  }
  reading_ = false;
  awaiting_read_.Complete();
}

Future<void> Evictions::Read() {
  const std::string path = EvictionsPath(core_.client().identity);
  const auto record = co_await core_.Get(path, {.fresh = true});
  METASTORE_CO_CHECK(record);
  unacknowledged_.reset();
  if (!watch_ || !*record) co_return absl::OkStatus();
  const auto heard = ParseEvictions((*record)->value);
  if (!heard) co_return absl::OkStatus();

  for (const EvictionRequest& request : *heard) {
    if (std::ranges::count(requests_, request) == 0) requests_.push_back(request);
  }
  // A lock looks for its request as it is woken, so this goes through a copy.
  for (const EvictionRequest& request : std::vector(requests_)) {
    if (!wake_(request.lock)) std::erase(requests_, request);
  }
  unacknowledged_ = (*record)->stat.version;
  AcknowledgeIfDone();
  co_return absl::OkStatus();
}

}  // namespace metastore::internal
