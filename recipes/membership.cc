#include <fmt/core.h>
#include <metastore/membership.h>

#include <algorithm>
#include <vector>

#include "core/text.h"
#include "recipes/document.h"

namespace metastore {
namespace {

using internal::InDoubt;
using internal::Json;
using internal::Quote;

using Names = std::set<std::string>;
// The state after a call; nullopt if the call changes nothing.
using Step = absl::StatusOr<std::optional<MembershipState>>;

absl::Status ParseNames(const Json& object, std::string_view field, Names& names) {
  const Json& list = object[field];
  if (list.type() != Json::Type::kArray) return internal::Malformed(field, "a list of names");
  for (const Json& element : list.elements()) {
    const std::optional<std::string> name = element.AsString();
    if (!name) return internal::Malformed(field, "a list of names");
    names.insert(*name);
  }
  return absl::OkStatus();
}

absl::Status ParseSet(const Json& object, MemberSet& set) {
  const absl::StatusOr<std::uint64_t> id = internal::CountIn(object, "id");
  if (!id.ok()) return id.status();
  set.id = *id;
  return ParseNames(object, "members", set.members);
}

absl::StatusOr<MembershipState> ParseMembership(const Json& json) {
  const absl::StatusOr<std::uint64_t> generation = internal::CountIn(json, "generation");
  if (!generation.ok()) return generation.status();
  MembershipState state;
  state.generation = *generation;
  absl::Status status = ParseSet(json["current"], state.current);
  if (const Json& proposed = json["proposed"]; !proposed.is_null()) {
    status.Update(ParseSet(proposed, state.proposed.emplace()));
    status.Update(ParseNames(proposed, "acknowledged", state.acknowledged));
  }
  if (!status.ok()) return status;
  // Otherwise a later proposal could get an id that is already taken.
  if (std::max(state.current.id, state.proposed ? state.proposed->id : 0) > state.generation) {
    return internal::Malformed("generation", "at least as large as each id");
  }
  return state;
}

Json Format(const Names& names) { return Json::Array({names.begin(), names.end()}); }

Json Format(const MemberSet& set) {
  return Json::Object().Set("id", set.id).Set("members", Format(set.members));
}

Json FormatNext(const MembershipState& state) {
  Json json = internal::NextDocument(state.generation).Set("current", Format(state.current));
  if (state.proposed) {
    json.Set("proposed", Format(*state.proposed).Set("acknowledged", Format(state.acknowledged)));
  }
  return json;
}

bool IsMajority(const Names& votes, const Names& members) {
  const auto in_favour = std::ranges::count_if(
      members, [&](const std::string& member) { return votes.contains(member); });
  return members.empty() || 2 * static_cast<std::size_t>(in_favour) > members.size();
}

bool IsPending(const MembershipState& state, std::uint64_t id) {
  return state.proposed && state.proposed->id == id;
}

Step AfterPropose(MembershipState state, std::uint64_t current_id, const Names& members) {
  if (state.proposed.value_or(state.current).members == members) return std::nullopt;
  if (state.proposed) {
    return MakeError(
        Error::kBadVersion,
        fmt::format("proposal {} is pending; wait for it or withdraw it", state.proposed->id));
  }
  if (state.current.id != current_id) {
    return MakeError(Error::kBadVersion,
                     fmt::format("the current members are set {}, not {}; refresh and decide again",
                                 state.current.id, current_id));
  }
  state.proposed.emplace();
  state.proposed->id = state.generation + 1;
  state.proposed->members = members;
  return state;
}

Step AfterAcknowledge(MembershipState state, std::uint64_t id, const std::string& member) {
  if (id != 0 && state.current.id == id) return std::nullopt;
  if (!IsPending(state, id)) {
    return MakeError(Error::kBadVersion,
                     fmt::format("proposal {} is neither pending nor current", id));
  }
  if (!state.current.members.contains(member) && !state.proposed->members.contains(member)) {
    return MakeError(
        Error::kInvalidArgument,
        fmt::format("{} is neither a current member nor one of proposal {}", Quote(member), id));
  }
  if (!state.acknowledged.insert(member).second) return std::nullopt;
  if (IsMajority(state.acknowledged, state.current.members) &&
      IsMajority(state.acknowledged, state.proposed->members)) {
    state.current = *std::exchange(state.proposed, std::nullopt);
  }
  return state;
}

Step AfterWithdraw(MembershipState state, std::uint64_t id) {
  if (id > state.generation) {
    return MakeError(Error::kNotFound, fmt::format("there has been no proposal {}", id));
  }
  if (id <= state.current.id) {
    return MakeError(Error::kBadVersion,
                     fmt::format("it is too late to withdraw proposal {}: set {} is current", id,
                                 state.current.id));
  }
  if (!IsPending(state, id)) return std::nullopt;
  state.proposed.reset();
  return state;
}

Future<void> Take(const internal::Document& document, InDoubt in_doubt,
                  std::function<Step(MembershipState)> step) {
  auto edit = [step = std::move(step)](
                  const internal::Erased& decoded) -> absl::StatusOr<std::optional<Json>> {
    const Step next = step(internal::StateOf<MembershipState>(decoded));
    if (!next.ok()) return next.status();
    if (!*next) return std::nullopt;
    return FormatNext(**next);
  };
  return document.Change(std::move(edit), in_doubt);
}

Future<std::uint64_t> RunPropose(internal::Document document, std::uint64_t current_id,
                                 Names members) {
  std::uint64_t id = 0;
  // Repeating it could bring back a proposal that someone has withdrawn since.
  Future<void> taking = Take(document, InDoubt::kCheck, [&](const MembershipState& state) {
    Step next = AfterPropose(state, current_id, members);
    const MembershipState& result = next.ok() && *next ? **next : state;
    id = result.proposed ? result.proposed->id : result.current.id;
    return next;
  });
  const absl::Status taken = co_await std::move(taking);
  METASTORE_CO_CHECK(taken);
  co_return id;
}

MembershipState StateIn(const internal::View::Row& row) {
  auto state = internal::StateOf<MembershipState>(row.value);
  state.problem = row.problem;
  return state;
}

}  // namespace

struct Membership::Owner : internal::Document {
  using Document::Document;
};

Future<Membership> Membership::Open(const Store& store, std::string_view path) {
  auto owner = std::make_shared<Owner>(store, path,
                                       internal::DecodeDocument<MembershipState, ParseMembership>,
                                       internal::GenerationOf<MembershipState>);
  return owner->core().Run([owner] { return internal::After(owner->Start(), Membership(owner)); });
}

MembershipState Membership::State() const { return StateIn(*owner_->row()); }

Future<void> Membership::Refresh() const {
  return owner_->core().Run([owner = owner_] { return owner->Refresh(); });
}

Future<std::uint64_t> Membership::Propose(std::uint64_t current_id,
                                          std::set<std::string> members) const {
  if (members.empty() || members.contains("") || !std::ranges::all_of(members, internal::IsUtf8)) {
    return owner_->core().Refuse<std::uint64_t>(MakeError(
        Error::kInvalidArgument,
        fmt::format("{}: propose at least one member, each with a name in UTF-8", owner_->path())));
  }
  std::size_t bytes = 0;
  for (const std::string& member : members) bytes += member.size();
  auto propose = [owner = owner_, current_id, members = std::move(members)] {
    return RunPropose(*owner, current_id, members);
  };
  return owner_->core().Run(std::move(propose), bytes);
}

Future<void> Membership::Acknowledge(std::uint64_t id, std::string_view member) const {
  return owner_->core().Run([owner = owner_, id, member = std::string(member)] {
    return Take(*owner, InDoubt::kRepeat, [id, member](MembershipState state) {
      return AfterAcknowledge(std::move(state), id, member);
    });
  });
}

Future<void> Membership::Withdraw(std::uint64_t id) const {
  return owner_->core().Run([owner = owner_, id] {
    return Take(*owner, InDoubt::kRepeat,
                [id](MembershipState state) { return AfterWithdraw(std::move(state), id); });
  });
}

Subscription Membership::OnChange(std::function<void(const MembershipState&)> listener) const {
  return owner_->view().Subscribe(
      [listener = std::move(listener)](const auto& /*path*/, const auto& /*before*/,
                                       const auto& after) { listener(StateIn(*after)); });
}

}  // namespace metastore
