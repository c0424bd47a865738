#include "capi/outcome.h"

#include <metastore/transaction.h>

#include "capi/handles.h"

namespace metastore::capi {
namespace {

static_assert(METASTORE_INTERNAL == static_cast<int>(Error::kInternal));

std::int64_t Milliseconds(std::optional<std::chrono::system_clock::time_point> time) {
  if (!time) return 0;
  return std::chrono::duration_cast<std::chrono::milliseconds>(time->time_since_epoch()).count();
}

}  // namespace

Outcome::Outcome() : metastore_result_t() {
  message = path = value = "";
  failed_operation = -1;
}

void Outcome::SetError(const absl::Status& status) {
  error = static_cast<std::int32_t>(ErrorOf(status));
  SetMessage(MessageOf(status));
  if (const auto index = FailedOperation(status)) {
    failed_operation = static_cast<std::int32_t>(*index);
  }
}

void Outcome::SetValue(std::string bytes) {
  value_ = std::move(bytes);
  value = value_.c_str();
  value_size = value_.size();
}

void Outcome::SetItems(std::vector<Item> list) {
  list_ = std::move(list);
  items_.reserve(list_.size());
  for (const Item& item : list_) {
    items_.push_back({item.name.c_str(), item.name.size(), item.value.c_str(), item.value.size(),
                      item.stat, item.flags});
  }
  items = items_.data();
  count = items_.size();
}

void Outcome::CloseHandles() {
  metastore_lock_close(std::exchange(lock, nullptr));
  metastore_candidate_close(std::exchange(candidate, nullptr));
  metastore_config_close(std::exchange(config, nullptr));
  metastore_subscription_close(std::exchange(subscription, nullptr));
}

OutcomePtr Failure(const absl::Status& status) {
  auto outcome = std::make_unique<Outcome>();
  outcome->SetError(status);
  return outcome;
}

metastore_stat_t ToC(const Stat& stat) {
  metastore_stat_t made = {};
  made.version.number = stat.version.number();
  made.version.epoch = stat.version.epoch();
  made.revision = stat.revision;
  made.session = stat.session;
  made.created_ms = Milliseconds(stat.created);
  made.modified_ms = Milliseconds(stat.modified);
  if (stat.ephemeral) made.flags |= METASTORE_STAT_EPHEMERAL;
  if (stat.created_by_self) made.flags |= METASTORE_STAT_CREATED_BY_SELF;
  if (stat.in_this_session) made.flags |= METASTORE_STAT_IN_THIS_SESSION;
  return made;
}

}  // namespace metastore::capi

int metastore_api_version() { return METASTORE_API_VERSION; }

const char* metastore_error_name(int error) {
  if (error < METASTORE_OK || error > METASTORE_INTERNAL) return "unknown";
  // The names are literals, so a NUL follows each.
  return Name(static_cast<metastore::Error>(error)).data();
}

int metastore_result_free(metastore_result_t* result) {
  const metastore::capi::OutcomePtr owned(static_cast<metastore::capi::Outcome*>(result));
  return owned ? owned->error : METASTORE_OK;
}
