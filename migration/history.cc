#include "migration/history.h"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "core/continuity.h"
#include "core/text.h"

namespace metastore::internal {
namespace {

using std::chrono::milliseconds;
using std::chrono::system_clock;

constexpr std::array<std::string_view, 5> kPhaseNames = {"not_started", "preparation", "copying",
                                                         "completed", "failed"};
// Every client reads the flag, so its texts are cut to this.
constexpr std::size_t kLongestText = 1000;
constexpr std::size_t kLongestAttempt = 64;
// In the year 2255, which a time_point can still hold.
constexpr std::int64_t kLatestMs = 9'000'000'000'000;

std::string Cut(std::string_view text) {
  std::string_view rest = text;
  while (!rest.empty() && text.size() - rest.size() + 4 <= kLongestText) TakeCodePoint(rest);
  return std::string(text.substr(0, text.size() - rest.size()));
}

std::optional<std::string> TextOf(const Json& json, std::size_t longest) {
  std::optional<std::string> text = json.AsString();
  return text && text->size() <= longest ? text : std::nullopt;
}

std::optional<system_clock::time_point> TimeOf(const Json& json) {
  const std::int64_t count = json.AsInteger().value_or(-1);
  if (count < 0 || count > kLatestMs) return std::nullopt;
  return system_clock::time_point(milliseconds(count));
}

std::int64_t InMilliseconds(system_clock::time_point time) {
  return std::chrono::floor<milliseconds>(time.time_since_epoch()).count();
}

std::optional<History::Run> RunOf(const Json& json) {
  const auto attempt = TextOf(json["attempt"], kLongestAttempt);
  const auto source = TextOf(json["source"], kLongestText);
  const auto target = TextOf(json["target"], kLongestText);
  const auto by = TextOf(json["by"], kLongestText);
  const auto started = TimeOf(json["startedMs"]);
  const auto* phase = std::ranges::find(kPhaseNames, json["phase"].AsString().value_or(""));
  if (!attempt || !source || !target || !by || !started || phase == kPhaseNames.end()) {
    return std::nullopt;
  }
  History::Run run;
  run.attempt = *attempt;
  run.source = *source;
  run.target = *target;
  run.by = *by;
  run.started = *started;
  run.ended = TimeOf(json["endedMs"]);
  run.phase = static_cast<MigrationPhase>(phase - kPhaseNames.begin());
  return run;
}

// Each move takes an epoch, so only a damaged flag has more.
void KeepLatest(std::vector<std::string>& moves) {
  if (moves.size() > kMaxEpoch) moves.erase(moves.begin(), moves.end() - kMaxEpoch);
}

}  // namespace

History History::Of(const Json& flag) {
  History history;
  for (const Json& json : flag["history"].elements()) {
    if (std::optional<Run> run = RunOf(json)) history.Begin(*std::move(run));
  }
  for (const Json& json : flag["moves"].elements()) {
    if (auto attempt = TextOf(json, kLongestAttempt)) history.moves.push_back(*std::move(attempt));
  }
  KeepLatest(history.moves);
  const std::int64_t epoch = flag["reachedEpoch"].AsInteger().value_or(0);
  if (epoch > 0 && epoch <= kMaxEpoch) history.epoch = epoch;
  return history;
}

void History::AddTo(Json& flag) const {
  Json all = Json::Array();
  for (const Run& run : runs) {
    Json json = Json::Object().Set("attempt", run.attempt).Set("source", run.source);
    json.Set("target", run.target).Set("by", run.by).Set("startedMs", InMilliseconds(run.started));
    if (run.ended) json.Set("endedMs", InMilliseconds(*run.ended));
    all.Append(json.Set("phase", kPhaseNames.at(static_cast<int>(run.phase))));
  }
  if (!runs.empty()) flag.Set("history", std::move(all));
  if (!moves.empty()) flag.Set("moves", Json::Array(moves));
  if (epoch != 0) flag.Set("reachedEpoch", epoch);
}

void History::Begin(Run run) {
  for (std::string* text : {&run.source, &run.target, &run.by}) *text = Cut(*text);
  runs.push_back(std::move(run));
  if (runs.size() <= kMostRuns) return;
  // Rehearsals and failures must not crowd out the moves, so the older half loses those first.
  const auto half = runs.begin() + kMostRuns / 2;
  const auto idle = std::find_if(
      runs.begin(), half, [](const Run& old) { return old.phase != MigrationPhase::kCompleted; });
  runs.erase(idle == half ? runs.begin() : idle);
}

void History::Note(std::string_view attempt, MigrationPhase phase,
                   std::optional<system_clock::time_point> ended) {
  const auto run = std::ranges::find(runs, attempt, &Run::attempt);
  if (run == runs.end()) return;
  run->phase = phase;
  run->ended = ended;
}

void History::Arrive(const std::string& attempt, std::uint32_t new_epoch) {
  epoch = new_epoch;
  if (attempt.empty() || std::ranges::count(moves, attempt) != 0) return;
  moves.push_back(attempt);
  KeepLatest(moves);
}

const std::string& UserName() {
  static const auto* const kName = [] {
    passwd entry{};
    passwd* found = nullptr;
    std::array<char, 16384> buffer{};
    getpwuid_r(geteuid(), &entry, buffer.data(), buffer.size(), &found);
    return new std::string(found != nullptr ? Printable(found->pw_name)
                                            : "uid " + std::to_string(geteuid()));
  }();
  return *kName;
}

}  // namespace metastore::internal
