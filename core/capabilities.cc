#include "core/capabilities.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/text.h"

namespace metastore {

std::string_view Name(Capability capability) {
  switch (capability) {
    case Capability::kGuardedWrites:
      return "guarded_writes";
    case Capability::kTransactions:
      return "transactions";
    case Capability::kOrderedSequences:
      break;
  }
  return "ordered_sequences";
}

absl::StatusOr<Capability> ParseCapability(std::string_view name) {
  std::string typed = internal::ToLower(internal::Trim(name));
  std::ranges::replace(typed, '-', '_');
  std::vector<std::string_view> names;
  for (const Capability capability : kAllCapabilities) {
    if (names.emplace_back(Name(capability)) == typed) return capability;
  }
  return MakeError(Error::kInvalidArgument,
                   fmt::format("{} is no capability; choose from {}", internal::Quote(name),
                               fmt::join(names, ", ")));
}

namespace internal {

Capabilities CapabilitiesOf(const Traits& traits) {
  Capabilities offered;
  if (traits.guarded_writes || traits.fences) offered.insert(Capability::kGuardedWrites);
  if (traits.transactions) offered.insert(Capability::kTransactions);
  if (traits.atomic_sequences) offered.insert(Capability::kOrderedSequences);
  return offered;
}

std::vector<std::string> NamesOf(const Capabilities& capabilities) {
  std::vector<std::string> names;
  for (const Capability capability : capabilities) names.emplace_back(Name(capability));
  return names;
}

absl::Status CheckRequired(const Options& options, const Session& session) {
  Capabilities missing = options.required_capabilities;
  for (const Capability offered : CapabilitiesOf(session.traits())) missing.erase(offered);
  if (options.read_only) missing.erase(Capability::kGuardedWrites);
  if (missing.empty()) return absl::OkStatus();
  return MakeError(Error::kUnsupported,
                   fmt::format("this client requires {}, which {} lacks",
                               fmt::join(NamesOf(missing), " and "), session.url().ToString()));
}

UsedCapabilities::UsedCapabilities(std::shared_ptr<ClientProfile> client,
                                   std::shared_ptr<Dispatcher> dispatcher)
    : client_(std::move(client)),
      dispatcher_(std::move(dispatcher)),
      used_(client_->options.required_capabilities) {
  client_->member.Set("capabilities", Json::Array(NamesOf(used_)));
}

void UsedCapabilities::Add(Capability capability) {
  AssertOnLoop(*client_->options.loop);
  if (!used_.insert(capability).second) return;
  client_->member.Set("capabilities", Json::Array(NamesOf(used_)));
  // No move can take away what the store does not have, so that is not worth a write.
  if (offered_.contains(capability)) UpdateMemberRecord();
  added_.Notify();
}

void UsedCapabilities::AddNeedsOf(WriteCall& call) {
  if (call.transaction) AddNeed(call, Capability::kTransactions);
  if (std::ranges::any_of(call.operations(), &Write::sequential)) {
    AddNeed(call, Capability::kOrderedSequences);
  }
}

void UsedCapabilities::AddNeed(WriteCall& call, Capability capability) {
  Add(capability);
  // The write may wait at the gate of a move, so this is asked only as it is sent.
  call.precondition = [weak = weak_from_this(), capability, other = std::move(call.precondition)] {
    const auto self = weak.lock();
    absl::Status kept = self ? self->CheckKept(capability) : absl::OkStatus();
    return kept.ok() && other ? other() : kept;
  };
}

void UsedCapabilities::SetSession(const std::shared_ptr<Session>& session) {
  if (session_.lock() == session) return;
  session_ = session;
  offered_ = CapabilitiesOf(session->traits());
  std::erase_if(forfeited_, [this](const auto& entry) { return offered_.contains(entry.first); });
  updates_ = 0;
  // The session copied the list as it opened, and a first use may have come since.
  if (session->member()["capabilities"].elements().size() != used_.size()) UpdateMemberRecord();
  dispatcher_->HoldWrites(updates_ != 0);
  if (updates_ == 0) awaiting_update_.Complete();
}

Background UsedCapabilities::UpdateMemberRecord() {
  const auto self = shared_from_this();
  const std::shared_ptr<Session> session = session_.lock();
  if (!session || client_->options.read_only || !session->full().ok()) co_return;
  ++updates_;
  dispatcher_->HoldWrites(true);
  // Yield first. Any request can find the local deadline passed and end the session, and callers
  // such as StoreCore::Attach go on to use that session.
  (void)co_await Sleep(session->loop(), Duration::zero());
  Future<void> updating = session->UpdateMemberRecord("capabilities", Json::Array(NamesOf(used_)));
  const absl::Status updated = co_await updating;
  // A full store must still take deletes, so writes go on. A plan will not see this use, but the
  // client itself still refuses to pause for a target that lacks it.
  if (!updated.ok() && !session->ended()) {
    client_->log.Warn("cannot note a capability in the member record: " + MessageOf(updated));
  }
  if (session != session_.lock() || --updates_ != 0) co_return;
  dispatcher_->HoldWrites(false);
  awaiting_update_.Complete();
}

Future<void> UsedCapabilities::Noted() {
  return updates_ == 0 ? Succeeded() : awaiting_update_.Add();
}

Capabilities UsedCapabilities::Among(const std::vector<std::string>& names) const {
  Capabilities found;
  for (const Capability capability : used_) {
    if (std::ranges::count(names, Name(capability)) != 0) found.insert(capability);
  }
  return found;
}

void UsedCapabilities::Forfeit(Capability capability, absl::Status why) {
  if (offered_.contains(capability)) forfeited_[capability] = std::move(why);
}

absl::Status UsedCapabilities::CheckKept(Capability capability) const {
  const auto found = forfeited_.find(capability);
  return found == forfeited_.end() ? absl::OkStatus() : found->second;
}

}  // namespace internal
}  // namespace metastore
