#include "migration/roots.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/path.h"
#include "core/text.h"
#include "migration/coordinator/blockers.h"
#include "migration/operator/operator.h"
#include "migration/selection.h"
#include "migration/versions.h"

namespace metastore::internal {
namespace {

constexpr const char* kNoticesPath = "/.metastore/inner";
constexpr const char* kOuterFlagPath = "/.metastore/outer";
constexpr int kNoticeFormat = 1;

// Innermost first.
std::vector<Url> RootsAround(Url url) {
  std::vector<Url> roots;
  while (!url.path.empty()) {
    url.path.erase(url.path.rfind('/'));
    roots.push_back(url);
  }
  return roots;
}

std::string NoticeOf(std::string_view inner_root) {
  return fmt::format("{}/{:016x}", kNoticesPath, KeyOf(inner_root));
}

// The control records of another root, by their paths from the top of the tree.
struct OtherRoot {
  OtherRoot() = default;

  // Ours or Pulsar's, whichever pauses or has committed.
  std::optional<Flag> flag;
  std::int64_t flag_revision = 0;
  std::optional<Record> marker;
};

Future<OtherRoot> ReadOtherRoot(std::shared_ptr<Session> session, Url root) {
  std::vector<std::string> paths;
  // The claim is read before the flags. If a pause shows without it, then either its coordinator is
  // dead and can never commit, or it began after this session registered, and will find that out.
  for (const char* path : {kClaimPath, kMarkerPath, kFlagPath, kPulsarFlagPath}) {
    paths.push_back(root.path + path);
  }
  auto readings = co_await retrying::ReadFromTop(session, paths);
  METASTORE_CO_CHECK(readings);
  for (Result<std::optional<Record>>& record : *readings) {
    // A wrapper of a backend may pass on its traits, and not this call.
    const Error kind = ErrorOf(record);
    if (kind == Error::kPermissionDenied || kind == Error::kUnsupported)
      record = std::optional<Record>();
    METASTORE_CO_CHECK(record);
  }
  const bool claimed = (*readings)[0]->has_value();
  OtherRoot other;
  other.marker = *(*readings)[1];
  for (std::size_t i = 2; i < paths.size(); ++i) {
    const std::optional<Record>& record = *(*readings)[i];
    if (!record) continue;
    const absl::StatusOr<Flag> flag = Flag::Parse(record->value);
    if (!flag.ok()) co_return Annotate(flag.status(), "cannot read the flag " + Quote(paths[i]));
    const bool under_way = flag->pauses() && (claimed || !flag->ours());
    if (flag->phase != MigrationPhase::kCompleted && (other.flag || !under_way)) continue;
    other.flag = *flag;
    other.flag_revision = record->stat.revision;
  }
  co_return other;
}

// When the store of this marker was last put to use; 0 if it never was. In a subtree that has
// moved, only a migration into an empty root can write a marker.
std::int64_t FilledAt(const std::optional<Record>& record) {
  if (!record) return 0;
  const absl::StatusOr<Marker> marker = Marker::Parse(record->value);
  return marker.ok() && marker->state != Marker::State::kVacant ? record->stat.revision : 0;
}

// Whether a move back into the root of this marker is filling `inner_root`, a path below it. Such a
// root has a new marker long before it is in service.
bool IsBeingFilled(const std::optional<Record>& record, std::string_view inner_root) {
  if (!record) return false;
  const absl::StatusOr<Marker> marker = Marker::Parse(record->value);
  return marker.ok() && marker->replacing &&
         marker->replacing->contents == Replacement::Contents::kCopy &&
         Exclusions(marker->replacing->spared).Find(inner_root) == nullptr;
}

}  // namespace

std::optional<std::string_view> InnerRootOf(std::string_view path) {
  for (std::size_t at = path.find(kPrivateRoot, 1); at != std::string_view::npos;
       at = path.find(kPrivateRoot, at + 1)) {
    if (IsPrivate(path.substr(at))) return path.substr(0, at);
  }
  return std::nullopt;
}

struct MovedSubtrees::Subtree {
  Url root;
  Exclusions left_behind;
  std::string news;
};

Future<MovedSubtrees> MovedSubtrees::Read(std::shared_ptr<Session> session, Control control) {
  MovedSubtrees moved;
  if (!session->traits().nested_roots) co_return moved;
  moved.own_root_ = session->url().path;
  std::vector<Future<void>> reads;
  reads.push_back(moved.ReadOuter(session, std::move(control)));
  reads.push_back(moved.ReadInner(session));
  const absl::Status status = co_await AllOf(std::move(reads));
  METASTORE_CO_CHECK(status);
  co_return moved;
}

Future<void> MovedSubtrees::ReadOuter(std::shared_ptr<Session> session, Control control) {
  const std::vector<Url> roots = RootsAround(session->url());
  std::vector<Future<OtherRoot>> reads;
  reads.reserve(roots.size());
  for (const Url& root : roots) reads.push_back(ReadOtherRoot(session, root));
  // A later move can lead to a fresh root inside the store that has moved. Such a root is in
  // service again, and can be told by a marker that is newer than the flag.
  std::int64_t filled_at = FilledAt(control.marker_record);
  const auto told = co_await retrying::Read(session, kOuterFlagPath);
  METASTORE_CO_CHECK(told);
  for (std::size_t i = 0; i < roots.size(); ++i) {
    Future<OtherRoot> reading = std::move(reads[i]);
    const auto other = co_await reading;
    METASTORE_CO_CHECK(other);
    const bool filling = IsBeingFilled(other->marker, own_root_.substr(roots[i].path.size()));
    if (other->flag && (filling || other->flag_revision > filled_at)) Add(roots[i], *other->flag);
    filled_at = std::max(filled_at, FilledAt(other->marker));
  }
  if (*told && (*told)->stat.revision > filled_at) {
    const absl::StatusOr<Flag> flag = Flag::Parse((*told)->value);
    METASTORE_CO_CHECK(flag);
    const bool known = std::ranges::any_of(subtrees_, [&](const auto& subtree) {
      return subtree->root.path.size() < own_root_.size();
    });
    if (!known) Add(session->url(), *flag);
  }
  co_return absl::OkStatus();
}

Future<void> MovedSubtrees::ReadInner(std::shared_ptr<Session> session) {
  const std::string parent = kNoticesPath;
  auto paths = co_await retrying::List(session, parent);
  METASTORE_CO_CHECK(paths);
  for (std::string& name : *paths) name = JoinPath(parent, name);
  const auto notices = co_await retrying::ReadAll(session, *paths);
  METASTORE_CO_CHECK(notices);
  std::vector<std::pair<Url, Future<OtherRoot>>> reads;
  for (std::size_t i = 0; i < paths->size(); ++i) {
    if (!(*notices)[i]) continue;
    const Json notice = Json::Parse((*notices)[i]->value).value_or(Json());
    const std::string path = notice["path"].AsString().value_or("");
    if (!ValidatePath(path).ok() || path == "/") {
      co_return MakeError(Error::kCorrupt, Quote((*paths)[i]) + " names no path");
    }
    Url root = session->url();
    root.path += path;
    reads.emplace_back(root, ReadOtherRoot(session, root));
  }
  for (auto& read : reads) {
    Future<OtherRoot> reading = std::move(read.second);
    const auto other = co_await reading;
    METASTORE_CO_CHECK(other);
    if (other->flag) Add(read.first, *other->flag);
  }
  co_return absl::OkStatus();
}

void MovedSubtrees::Add(Url root, const Flag& flag) {
  undecided_ = undecided_ || flag.pauses();
  std::string news = fmt::format("{} {} to {}", root.ToString(),
                                 flag.pauses() ? "is moving" : "has moved", flag.target);
  subtrees_.push_back(std::make_shared<const Subtree>(
      Subtree{std::move(root), Exclusions(flag.excluded), std::move(news)}));
}

const std::string* MovedSubtrees::NewsOf(std::string_view path) const {
  if (subtrees_.empty()) return nullptr;
  const std::string from_top = own_root_ + std::string(path);
  for (const auto& subtree : subtrees_) {
    const std::string& root = subtree->root.path;
    if (!root.empty() && !IsWithin(from_top, root)) continue;
    const std::string within = from_top == root ? "/" : from_top.substr(root.size());
    if (within == "/" || subtree->left_behind.Find(within) == nullptr) return &subtree->news;
  }
  return nullptr;
}

absl::Status MovedSubtrees::Admit(std::string_view path) const {
  const std::string* news = NewsOf(path);
  if (news == nullptr) return absl::OkStatus();
  return MakeError(Error::kReadOnly,
                   fmt::format("cannot write {}: {}; open that store instead", Quote(path), *news));
}

Future<void> OuterRoots::Notify(std::shared_ptr<Operator> op) {
  const std::vector<Url> roots = RootsAround(op->source());
  absl::Status status;
  for (const Url& root : roots) {
    const absl::Status told = co_await NotifyOne(op, root);
    status.Update(told);
  }
  co_return status;
}

Future<void> OuterRoots::NotifyOne(std::shared_ptr<Operator> op, Url root) {
  const auto session = co_await op->Dial(root, /*read_only=*/false);
  METASTORE_CO_CHECK(session);
  sessions_.push_back(*session);
  const std::string path = op->source().path.substr(root.path.size());
  Write write = Write::Put(NoticeOf(path),
                           Json::Object().Set("format", kNoticeFormat).Set("path", path).Dump());
  // Even if it exists, since its new version is what stops a slow WithdrawNotices.
  Future<Written> writing =
      retrying::Repeat(*session, [&] { return retrying::Commit(*session, write); });
  const auto written = co_await writing;
  co_return written.ok() ? absl::OkStatus() : Annotate(written.status(), root.ToString());
}

Future<std::string> OuterRoots::Blocker() const {
  std::vector<std::string> clients;
  for (const std::shared_ptr<Session>& session : sessions_) {
    const auto members = co_await ReadMembers(session);
    METASTORE_CO_CHECK(members);
    for (const Member& member : *members) {
      if (member.is_operator) continue;
      clients.push_back(fmt::format("{} by {}", member.label, session->url().ToString()));
    }
  }
  if (clients.empty()) co_return std::string();
  co_return fmt::format(
      "these clients reach the source by a root around it, and cannot follow: {}; stop them for "
      "the move, or move that root instead",
      Enumerate(clients, clients.size()));
}

Future<void> OuterRoots::Close() {
  std::vector<Future<void>> closing;
  closing.reserve(sessions_.size());
  for (const std::shared_ptr<Session>& session : sessions_) closing.push_back(session->Close());
  return AllOf(std::move(closing));
}

Future<void> TellInnerRoots(std::shared_ptr<Session> source, InnerEpochs roots, Flag committed,
                            std::optional<Guard> guard) {
  if (!source->traits().nested_roots) co_return absl::OkStatus();
  committed.excluded.clear();
  committed.history = History();
  for (const auto& root : roots) {
    Write write = Write::Put(root.first + kOuterFlagPath, committed.Serialize());
    write.guard = guard;
    const auto written = co_await retrying::Commit(source, write);
    METASTORE_CO_CHECK(written);
  }
  co_return absl::OkStatus();
}

// A coordinator claims the store and then writes its notice. So if there is no claim after the
// notice was read, any notice that a later move needs has another version.
Future<void> WithdrawNotices(std::shared_ptr<Operator> op, std::shared_ptr<Session> store) {
  if (!store->traits().nested_roots) co_return absl::OkStatus();
  const std::vector<Url> roots = RootsAround(store->url());
  for (const Url& root : roots) {
    const auto outer = co_await op->Dial(root, /*read_only=*/false, /*tries=*/1);
    if (!outer.ok()) continue;
    const SessionScope scope(*outer);
    const std::string path = store->url().path.substr(root.path.size());
    Write write = Write::Delete(NoticeOf(path));
    const auto notice = co_await retrying::Read(*outer, write.path);
    if (!notice.ok() || !*notice) continue;
    const auto control = co_await ReadControl(store);
    METASTORE_CO_CHECK(control);
    if (control->claim || !control->flag_record || control->flag.ours()) break;
    write.if_version = (*notice)->stat.version;
    write.guard = Guard{path + control->flag_path, control->flag_record->stat.version};
    (void)co_await retrying::Commit(*outer, write);
  }
  co_return absl::OkStatus();
}

Future<void> RaiseInnerEpochs(std::shared_ptr<Session> target, InnerEpochs roots,
                              std::uint32_t at_least, std::optional<Guard> guard) {
  for (const auto& root : roots) {
    Marker marker;
    marker.epoch = std::max(root.second + 1, at_least);
    Write write = Write::Put(root.first + kMarkerPath, marker.Serialize());
    write.guard = guard;
    const auto written = co_await Swap(target, std::nullopt, write);
    METASTORE_CO_CHECK(written);
  }
  co_return absl::OkStatus();
}

}  // namespace metastore::internal
