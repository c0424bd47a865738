#include "storage_node.h"

#include <charconv>
#include <optional>
#include <utility>

namespace storage {
namespace {

using metastore::Error;

constexpr int kMaxShards = 1024;

std::optional<int> ParseShardCount(std::string_view text) {
  int count = 0;
  const char* last = text.data() + text.size();
  const auto [end, error] = std::from_chars(text.data(), last, count);
  if (error != std::errc() || end != last || count < 1 || count > kMaxShards) return std::nullopt;
  return count;
}

metastore::ConfigOptions Settings() {
  metastore::ConfigOptions options;
  options.base = {{"shards", "4"}};
  options.validators["shards"] = [](std::string_view value) {
    return ParseShardCount(value) ? absl::OkStatus()
                                  : absl::InvalidArgumentError("give a number from 1 to 1024");
  };
  return options;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Node>> Node::Start(const metastore::Store& store,
                                                  const std::string& name) {
  const metastore::ServiceRegistry registry(store, "/storage/nodes");
  auto config = metastore::DynamicConfig::Open(store, "/storage/config", Settings()).Get();
  if (!config.ok()) return config.status();
  auto nodes = registry.Watch().Get();
  if (!nodes.ok()) return nodes.status();
  auto assigned = Table::Open(store, "/storage/assigned").Get();
  if (!assigned.ok()) return assigned.status();
  auto owners = Table::Open(store, "/storage/owners").Get();
  if (!owners.ok()) return owners.status();
  auto registration = registry.Register(name, name + ":3181").Get();
  if (!registration.ok()) return registration.status();
  auto candidate = metastore::Election(store, "/storage/controller").Stand(name).Get();
  if (!candidate.ok()) return candidate.status();

  std::unique_ptr<Node> node(new Node(store, name, *config, *nodes, *assigned, *owners));
  node->registration_ = *std::move(registration);
  node->candidate_ = *std::move(candidate);
  node->Listen();
  return node;
}

Node::Node(metastore::Store store, std::string name, metastore::DynamicConfig config,
           metastore::ServiceView nodes, Table assigned, Table owners)
    : store_(std::move(store)),
      name_(std::move(name)),
      config_(std::move(config)),
      nodes_(std::move(nodes)),
      assigned_(std::move(assigned)),
      owners_(std::move(owners)) {}

absl::Status Node::Write(const std::string& shard, const std::string& value) const {
  const auto lock = LockOf(shard);
  if (!lock) return metastore::MakeError(Error::kFenced, name_ + " does not own shard " + shard);
  return lock->Put("/storage/data/" + shard, value).Get().status();
}

std::set<std::string> Node::Shards() const {
  std::set<std::string> shards;
  const std::lock_guard guard(mutex_);
  for (const auto& [shard, lock] : locks_) {
    if (lock->ValidToken()) shards.insert(shard);
  }
  return shards;
}

std::shared_ptr<metastore::ResourceLock> Node::LockOf(const std::string& shard) const {
  const std::lock_guard guard(mutex_);
  const auto found = locks_.find(shard);
  return found == locks_.end() ? nullptr : found->second;
}

// Whatever changes, the node compares what is with what should be. So a step that fails needs no
// retry of its own: the end of the outage, or the release of the busy lock, is a change too.
void Node::Listen() {
  const auto reconcile = [this](const auto&...) { Reconcile(); };
  subscriptions_.push_back(store_.OnSessionEvent([this](const metastore::SessionEvent& event) {
    using enum metastore::SessionEventType;
    if (event.type == kReconnected || event.type == kSessionReestablished) Reconcile();
  }));
  subscriptions_.push_back(config_.OnChange(reconcile));
  subscriptions_.push_back(candidate_.OnChange(reconcile));
  subscriptions_.push_back(nodes_.OnChange(reconcile));
  subscriptions_.push_back(assigned_.OnChange(reconcile));
  subscriptions_.push_back(owners_.OnChange(reconcile));
}

void Node::Reconcile() {
  const bool read_only = config_.Get("read_only_node") == name_;
  if (read_only != registration_.read_only()) {
    registration_.SetReadOnly(read_only).Get().IgnoreError();
  }
  AssignShards();
  LockAssignedShards();
}

void Node::AssignShards() {
  const std::optional<metastore::Token> term = candidate_.ValidToken();
  if (!term) return;
  // What the last controller or an operator wrote may not have been announced here yet.
  if (term != caught_up_in_term_) {
    if (!config_.Refresh().Get().ok() || !nodes_.Refresh().Get().ok()) return;
    caught_up_in_term_ = *term;
  }

  std::vector<std::string> writable;
  for (const auto& [name, node] : nodes_.Services()) {
    if (!node.read_only) writable.push_back(name);
  }
  if (writable.empty()) return;

  const int shards = ParseShardCount(config_.Get("shards").value_or("")).value_or(0);
  for (int shard = 0; shard < shards; ++shard) {
    const std::string path = "/storage/assigned/" + std::to_string(shard);
    const std::string& owner = writable[shard % writable.size()];
    const Table::Entry now = assigned_.Get(path);
    if (now && now->value == owner) continue;
    if (!candidate_.Put(path, owner).Get().ok()) return;
  }
}

void Node::LockAssignedShards() {
  for (const auto& [path, owner] : assigned_.Entries()) {
    const std::string shard = path.substr(path.rfind('/') + 1);
    const bool mine = owner->value == name_;
    // A suspended lock is kept: it heals by itself.
    const auto held = LockOf(shard);
    if (held && (!mine || held->state() == metastore::LockState::kLost)) {
      held->Release().Detach();
      const std::lock_guard guard(mutex_);
      locks_.erase(shard);
    }
    if (!mine || LockOf(shard) || owners_.Get("/storage/owners/" + shard)) continue;

    auto lock = metastore::LockManager(store_).Acquire("/storage/owners/" + shard, name_).Get();
    if (!lock.ok()) continue;
    const std::lock_guard guard(mutex_);
    locks_[shard] = std::make_shared<metastore::ResourceLock>(*std::move(lock));
  }
}

}  // namespace storage
