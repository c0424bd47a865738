#include "migration/control.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <set>

#include "core/continuity.h"
#include "core/dispatcher.h"
#include "core/json.h"
#include "core/path.h"
#include "core/text.h"

namespace metastore {
namespace {

constexpr std::array<std::string_view, 5> kPhaseNames = {"NOT_STARTED", "PREPARATION", "COPYING",
                                                         "COMPLETED", "FAILED"};

}  // namespace

std::string_view Name(MigrationPhase phase) { return kPhaseNames.at(static_cast<int>(phase)); }

namespace internal {
namespace {

constexpr int kFormat = 1;
constexpr std::array<std::string_view, 3> kStateNames = {"vacant", "proposed", "active"};
constexpr std::array<std::string_view, 3> kContentsNames = {"outdated", "copy", "nothing"};
constexpr int kMostSwaps = 10;
constexpr std::int64_t kLongestPauseMs = 24 * 3'600'000;

absl::Status Corrupt(std::string_view cause) { return MakeError(Error::kCorrupt, cause); }

std::string Text(const Json& object, std::string_view key) {
  return object[key].AsString().value_or("");
}

std::vector<std::string> Texts(const Json& object, std::string_view key) {
  std::vector<std::string> texts;
  for (const Json& text : object[key].elements()) texts.push_back(text.AsString().value_or(""));
  return texts;
}

// Checks what flags and markers share. Pulsar's flag has neither a format nor an epoch.
absl::StatusOr<Json> ParseObject(std::string_view text) {
  absl::StatusOr<Json> json = Json::Parse(text);
  if (!json.ok()) return json;
  if (json->type() != Json::Type::kObject) return Corrupt("it is not a JSON object");
  if ((*json)["format"].AsInteger().value_or(kFormat) != kFormat) {
    return Corrupt("its format is that of a later release");
  }
  for (const char* key : {"epoch", "sourceEpoch"}) {
    const std::int64_t epoch = (*json)[key].AsInteger().value_or(0);
    if (epoch < 0 || epoch > kMaxEpoch) return Corrupt("its epoch is out of range");
  }
  return json;
}

template <typename Enum, std::size_t N>
std::optional<Enum> Lookup(const std::array<std::string_view, N>& names, std::string_view name) {
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) return std::nullopt;
  return static_cast<Enum>(found - names.begin());
}

int Progress(const Flag& flag) {
  if (flag.phase == MigrationPhase::kCompleted) return 4;
  if (flag.pending()) return flag.pauses() ? 3 : 2;
  return flag.phase == MigrationPhase::kFailed ? 1 : 0;
}

template <typename T>
absl::StatusOr<T> ParseRecord(const std::optional<Record>& record, std::string_view path,
                              const Url& url) {
  absl::StatusOr<T> parsed = record ? T::Parse(record->value) : T();
  if (parsed.ok()) return parsed;
  return Corrupt(
      fmt::format("cannot tell whether {} has moved, since {} is unreadable ({}); "
                  "mend that record with the store's own tools",
                  url.ToString(), path, MessageOf(parsed.status())));
}

Marker Activated(Marker marker, std::uint32_t epoch) {
  marker.state = Marker::State::kActive;
  marker.epoch = epoch;
  marker.writer = 0;
  marker.replacing.reset();
  return marker;
}

// Only a coordinator creates a flag, since a client's login might keep the record to itself.
bool LacksHistory(const Control& target, const Marker& committed) {
  return target.flag_record && !target.claim && !target.flag.pending() &&
         !committed.attempt.empty() && target.marker.attempt == committed.attempt &&
         target.flag.history.epoch < committed.history.epoch;
}

}  // namespace

bool IsData(std::string_view path) { return !IsPrivate(path) && !IsWithin(path, kPulsarRoot); }

absl::StatusOr<Flag> Flag::Parse(std::string_view text) {
  const absl::StatusOr<Json> json = ParseObject(text);
  if (!json.ok()) return json.status();
  const auto phase = Lookup<MigrationPhase>(kPhaseNames, Text(*json, "phase"));
  if (!phase) return Corrupt("its phase is unknown");
  Flag flag;
  flag.phase = *phase;
  flag.target = Text(*json, "targetUrl");
  flag.attempt = Text(*json, "attempt");
  flag.witness = Text(*json, "witness");
  flag.reason = Text(*json, "reason");
  flag.excluded = Texts(*json, "excluded");
  flag.lacks = Texts(*json, "lacks");
  flag.copy_early = (*json)["copyEarly"].AsBool().value_or(false);
  flag.minds_acls = (*json)["mindsAcls"].AsBool().value_or(false);
  flag.keeps_lists = (*json)["keepsLists"].AsBool().value_or(false);
  flag.list_samples = Texts(*json, "listSamples");
  std::erase_if(flag.list_samples,
                [](const std::string& path) { return !ValidatePath(path).ok(); });
  flag.history = History::Of(*json);
  flag.epoch = (*json)["epoch"].AsInteger().value_or(0);
  flag.max_pause = milliseconds(
      std::clamp<std::int64_t>((*json)["maxPauseMs"].AsInteger().value_or(0), 0, kLongestPauseMs));
  const bool needs_target = flag.pending() || flag.phase == MigrationPhase::kCompleted;
  if (needs_target && flag.target.empty()) return Corrupt("it names no target");
  if (!flag.witness.empty() && !ValidatePath(flag.witness).ok()) {
    return Corrupt("its witness is not a path");
  }
  return flag;
}

std::string Flag::Serialize() const {
  Json json = Json::Object().Set("phase", Name(phase));
  if (!target.empty()) json.Set("targetUrl", target);
  json.Set("format", kFormat);
  if (ours()) {
    json.Set("attempt", attempt).Set("witness", witness).Set("epoch", epoch);
    json.Set("maxPauseMs", std::chrono::ceil<milliseconds>(max_pause).count());
  }
  if (!excluded.empty()) json.Set("excluded", Json::Array(excluded));
  if (!lacks.empty()) json.Set("lacks", Json::Array(lacks));
  if (copy_early) json.Set("copyEarly", true);
  if (minds_acls) json.Set("mindsAcls", true);
  if (keeps_lists) json.Set("keepsLists", true);
  if (!list_samples.empty()) json.Set("listSamples", Json::Array(list_samples));
  if (!reason.empty()) json.Set("reason", reason);
  history.AddTo(json);
  return json.Dump();
}

absl::StatusOr<Marker> Marker::Parse(std::string_view text) {
  const absl::StatusOr<Json> json = ParseObject(text);
  if (!json.ok()) return json.status();
  const auto state = Lookup<State>(kStateNames, Text(*json, "state"));
  if (!state) return Corrupt("its state is unknown");
  Marker marker;
  marker.state = *state;
  marker.source = Text(*json, "source");
  marker.attempt = Text(*json, "attempt");
  marker.epoch = (*json)["epoch"].AsInteger().value_or(0);
  marker.source_epoch = (*json)["sourceEpoch"].AsInteger().value_or(0);
  marker.writer = ParseNumber<SessionId>(Text(*json, "writer"), 16).value_or(0);
  const Json& replacing = (*json)["replacing"];
  if (replacing.is_null()) return marker;
  const auto contents = Lookup<Replacement::Contents>(kContentsNames, Text(replacing, "contents"));
  if (!contents) return Corrupt("it does not say what the store contains");
  marker.attempt = Text(replacing, "attempt");
  marker.replacing.emplace().contents = *contents;
  marker.replacing->spared = Texts(replacing, "spared");
  return marker;
}

std::string Marker::Serialize() const {
  Json json = Json::Object().Set("format", kFormat);
  json.Set("state", kStateNames.at(static_cast<int>(state))).Set("epoch", epoch);
  if (writer != 0) json.Set("writer", fmt::format("{:016x}", writer));
  json.Set("source", source).Set("sourceEpoch", source_epoch);
  if (!replacing) return json.Set("attempt", attempt).Dump();
  // Release 0.1.0 must not recognize this attempt. It would undo it by deleting what is spared too,
  // or put the store in service while that still forwards.
  Json fields = Json::Object().Set("attempt", attempt);
  fields.Set("contents", kContentsNames.at(static_cast<int>(replacing->contents)));
  fields.Set("spared", Json::Array(replacing->spared));
  return json.Set("attempt", "replacing").Set("replacing", std::move(fields)).Dump();
}

Future<Control> ReadControl(std::shared_ptr<Session> session) {
  const std::array paths = {kFlagPath, kPulsarFlagPath, kPulsarRoot, kMarkerPath, kClaimPath};
  std::vector<std::string> wanted(paths.begin(), paths.end());
  auto records = co_await retrying::ReadAll(session, std::move(wanted));
  METASTORE_CO_CHECK(records);
  Control control;
  control.pulsar = (*records)[1] || (*records)[2];
  // Pulsar's comes second, so that it wins a tie in a store that has it.
  for (std::size_t i = 0; i < (control.pulsar ? 2 : 1); ++i) {
    auto flag = ParseRecord<Flag>((*records)[i], paths.at(i), session->url());
    METASTORE_CO_CHECK(flag);
    if (Progress(*flag) < Progress(control.flag) && Progress(control.flag) > 1) continue;
    control.flag = *std::move(flag);
    control.flag_path = paths.at(i);
    control.flag_record = std::move((*records)[i]);
  }
  control.marker_record = std::move((*records)[3]);
  auto marker = ParseRecord<Marker>(control.marker_record, kMarkerPath, session->url());
  // These reads are no snapshot, and the marker's may be from before a whole move back.
  if (marker.ok() && marker->epoch < control.flag.history.epoch) {
    auto later = co_await retrying::Read(session, kMarkerPath);
    METASTORE_CO_CHECK(later);
    control.marker_record = *std::move(later);
    marker = ParseRecord<Marker>(control.marker_record, kMarkerPath, session->url());
  }
  METASTORE_CO_CHECK(marker);
  control.marker = *std::move(marker);
  control.claim = std::move((*records)[4]);
  co_return control;
}

Future<Record> Swap(std::shared_ptr<Session> session, std::optional<Record> seen, Write write) {
  write.if_absent = !seen;
  if (seen) write.if_version = seen->stat.version;
  for (int tries = 1;; ++tries) {
    const auto written = co_await retrying::Commit(session, write);
    if (written.ok()) co_return Record{write.value, written->stat};
    const Error kind = ErrorOf(written);
    if (kind != Error::kBadVersion && kind != Error::kOutcomeUnknown) co_return written.status();
    auto found = co_await retrying::Read(session, write.path);
    METASTORE_CO_CHECK(found);
    if (*found && (*found)->value == write.value) co_return **std::move(found);
    const bool unchanged =
        *found && seen ? (*found)->stat.revision == seen->stat.revision : !*found && !seen;
    if (!unchanged) co_return MakeError(Error::kBadVersion, "someone else changed " + write.path);
    if (tries == kMostSwaps)
      co_return MakeError(Error::kOutcomeUnknown, MessageOf(written.status()));
  }
}

Future<Control> FailAttempt(std::shared_ptr<Session> source, std::string attempt,
                            std::string reason) {
  while (true) {
    auto control = co_await ReadControl(source);
    METASTORE_CO_CHECK(control);
    Flag& flag = control->flag;
    if (!flag.ours() || flag.attempt != attempt || !flag.pending()) co_return control;
    flag.phase = MigrationPhase::kFailed;
    flag.reason = reason.substr(0, 4000);
    flag.history.Note(attempt, flag.phase);
    Write write = Write::Put(control->flag_path, flag.Serialize());
    auto failed = co_await Swap(source, control->flag_record, std::move(write));
    if (ErrorOf(failed) == Error::kBadVersion) continue;
    METASTORE_CO_CHECK(failed);
    control->flag_record = *std::move(failed);
    co_return control;
  }
}

bool Supersedes(const Marker& committed, const Control& control) {
  // The marker shows that the commit filled this very store. A later move out has a higher epoch.
  return control.flag.phase == MigrationPhase::kCompleted && control.flag.ours() &&
         control.flag.epoch < committed.epoch && !committed.attempt.empty() &&
         control.marker.attempt == committed.attempt;
}

std::optional<Marker> CommitShownIn(const Control& control) {
  const History& history = control.flag.history;
  const Marker& marker = control.marker;
  if (marker.state != Marker::State::kProposed || history.moves.empty() ||
      history.moves.back() != marker.attempt ||
      history.epoch <= std::max(marker.epoch, marker.source_epoch)) {
    return std::nullopt;
  }
  return Activated(marker, history.epoch);
}

Future<void> Activate(std::shared_ptr<Session> target, Marker committed) {
  while (true) {
    const auto control = co_await ReadControl(target);
    METASTORE_CO_CHECK(control);
    const bool forwards = control->flag.phase == MigrationPhase::kCompleted;
    if (forwards && !Supersedes(committed, *control)) co_return absl::OkStatus();
    // Everyone writes the same bytes for one commit, so that no one meets a conflict.
    if (forwards || LacksHistory(*control, committed)) {
      Flag flag = forwards ? Flag() : control->flag;
      flag.history = committed.history;
      Write write = Write::Put(control->flag_path, flag.Serialize());
      const auto written = co_await Swap(target, control->flag_record, std::move(write));
      if (forwards && ErrorOf(written) == Error::kBadVersion) continue;
      if (forwards) METASTORE_CO_CHECK(written);
    }
    const Marker& present = control->marker;
    const bool proposed = present.state == Marker::State::kProposed;
    if (proposed ? present.attempt != committed.attempt : present.epoch >= committed.epoch) {
      co_return absl::OkStatus();
    }
    const Marker active = Activated(proposed ? present : committed, committed.epoch);
    Write write = Write::Put(kMarkerPath, active.Serialize());
    const auto written = co_await Swap(target, control->marker_record, std::move(write));
    if (ErrorOf(written) != Error::kBadVersion) co_return written.status();
  }
}

Marker MarkerFor(const Flag& flag, const Url& source, std::uint32_t source_epoch) {
  Marker marker;
  marker.source = source.ToString();
  marker.attempt = flag.attempt;
  marker.source_epoch = source_epoch;
  marker.epoch = flag.ours() ? flag.epoch : std::min(source_epoch + 1, kMaxEpoch);
  marker.history = flag.history;
  marker.history.Arrive(flag.attempt, marker.epoch);
  return marker;
}

Future<std::vector<Openness>> ReadOpenness(std::shared_ptr<Session> source,
                                           std::vector<std::string> paths,
                                           std::vector<std::int64_t> revisions) {
  std::vector<Openness> openness(paths.size(), Openness::kOpen);
  if (paths.empty() || !source->traits().access_lists) co_return openness;
  const auto found = co_await retrying::Call(source, &Backend::Restricted, paths);
  METASTORE_CO_CHECK(found);
  // An absent record is not restricted, and a successor has a list of its own. So a list counts as
  // open only if the same write of the record is still there afterwards.
  const auto records = co_await retrying::ReadAll(source, paths);
  METASTORE_CO_CHECK(records);
  const std::set<std::string_view> restricted(found->begin(), found->end());
  for (std::size_t i = 0; i < paths.size(); ++i) {
    const std::optional<Record>& record = (*records)[i];
    if (restricted.contains(paths[i])) {
      openness[i] = Openness::kRestricted;
    } else if (!record || record->stat.revision != revisions[i]) {
      openness[i] = Openness::kChanged;
    }
  }
  co_return openness;
}

std::string LabelOf(std::string_view member) {
  const Json json = Json::Parse(member).value_or(Json());
  if (json["host"].is_null()) return "a client with an unreadable record";
  const std::string place =
      fmt::format("pid {} on {}", json["pid"].AsInteger().value_or(0), Text(json, "host"));
  const std::string name = Text(json, "name");
  return Printable(name.empty() ? place : fmt::format("{} ({})", name, place));
}

Future<std::vector<Member>> ReadMembers(std::shared_ptr<Session> session) {
  const std::string parent(kMembersPath);
  auto paths = co_await retrying::List(session, parent);
  METASTORE_CO_CHECK(paths);
  for (std::string& name : *paths) name = JoinPath(parent, name);
  // Outsiders can create records here even in a sealed store, and may keep us from reading them.
  std::erase_if(*paths, [&parent](const std::string& path) {
    const auto id = ParseNumber<SessionId>(path.substr(parent.size() + 1), 16);
    return !id || MemberPath(*id) != path;
  });
  const auto records = co_await retrying::ReadAll(session, *paths);
  METASTORE_CO_CHECK(records);
  std::vector<Member> members;
  for (std::size_t i = 0; i < paths->size(); ++i) {
    const std::optional<Record>& record = (*records)[i];
    if (!record || !record->stat.ephemeral) continue;
    const Json json = Json::Parse(record->value).value_or(Json());
    Member& member = members.emplace_back();
    member.path = (*paths)[i];
    member.session = record->stat.session;
    member.is_guest = json["guest"].AsBool().value_or(false);
    member.guest_of = ParseNumber<SessionId>(Text(json, "guestOf"), 16);
    member.label = LabelOf(record->value);
    member.is_operator = Text(json, "role") == "operator";
    member.reached = Text(json["probe"], "attempt");
    member.problem = Printable(Text(json["probe"], "problem"));
    member.owes_early_copies = !json["probe"]["copied"].AsBool().value_or(true);
    member.acknowledged = Text(json, "acknowledged");
    member.compared_logins = Text(json["logins"], "attempt");
    member.login_problem = Printable(Text(json["logins"], "problem"));
    member.via = Texts(json, "via");
    if (!json["capabilities"].is_null()) member.capabilities = Texts(json, "capabilities");
  }
  co_return members;
}

Future<std::vector<std::string>> WaitingFor(std::shared_ptr<Session> source, Flag flag,
                                            bool pulsar) {
  std::vector<std::string> waiting;
  if (flag.ours()) {
    const auto members = co_await ReadMembers(source);
    METASTORE_CO_CHECK(members);
    for (const Member& member : *members) {
      const std::string& answered = flag.pauses() ? member.acknowledged : member.reached;
      if (!member.is_operator && answered != flag.attempt) waiting.push_back(member.label);
    }
  }
  if (pulsar && flag.pauses()) {
    const auto names = co_await retrying::List(source, kPulsarParticipants);
    METASTORE_CO_CHECK(names);
    for (const std::string& name : *names) waiting.push_back("Pulsar participant " + name);
  }
  co_return waiting;
}

}  // namespace internal
}  // namespace metastore
