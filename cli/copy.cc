// `metastore cp`. It looks at both sides first, so that a copy which is refused has written
// nothing.
#include <fmt/core.h>

#include "cli/progress.h"
#include "cli/records.h"
#include "cli/reports.h"
#include "core/path.h"
#include "core/text.h"
#include "migration/control.h"

namespace metastore::cli {
namespace {

using internal::RecordTree;
using internal::TreeNode;

// The values of one round of reads and writes add up to about this.
constexpr std::size_t kCopyRoundBytes = 8 << 20;

// The record at `path`, and if `recursive` all below it.
RecordTree ReadSide(const Store& store, const std::string& path, bool recursive) {
  if (recursive) return Await(internal::ReadTree(store, path));
  RecordTree tree;
  if (const auto record = Await(store.Get(path, {.fresh = true}))) {
    tree[path] = internal::NodeOf(*record);
  }
  return tree;
}

// Fails if there are `obstacles`, and names each.
void RefuseCopy(Error kind, const std::vector<std::string>& obstacles, std::string_view advice) {
  if (obstacles.empty()) return;
  for (const std::string& obstacle : obstacles) Complain(obstacle);
  Fail(kind, fmt::format("nothing was copied; {}", advice));
}

class TreeCopy {
 public:
  TreeCopy(const Store& source, const Store& target, const Arguments& arguments)
      : source_(source),
        target_(target),
        from_(RootOf(arguments, 0)),
        to_(RootOf(arguments, 1)),
        recursive_(arguments.Has("recursive")) {}

  // Leaves in `wanted_` only the records to write.
  void Plan(bool overwrite, bool drop_acls) {
    wanted_ = ReadSide(source_, from_, recursive_);
    if (wanted_.empty() && from_ != "/") FailAbsent(from_);
    present_ = ReadSide(target_, to_, recursive_);
    unreadable_ = internal::UnreadableIn(wanted_);
    std::erase_if(wanted_, [this](const auto& entry) { return !Needs(entry.first, entry.second); });

    std::vector<std::string> paths;
    std::vector<std::string> unfit;
    std::vector<std::string> protected_targets;
    std::vector<std::string> conflicts;
    for (const auto& [path, node] : wanted_) {
      paths.push_back(path);
      const std::string copy = Rebase(path, from_, to_);
      if (const auto call = internal::MakePut(copy, "", {}); !call.ok()) {
        unfit.push_back(MessageOf(call.status()));
      } else if (node.size > kMaxValueBytes) {
        unfit.push_back(fmt::format("{} has {} bytes, and the limit is {}", path,
                                    internal::FormatCount(node.size),
                                    internal::FormatCount(kMaxValueBytes)));
      }
      const auto there = present_.find(copy);
      if (there == present_.end()) continue;
      if (there->second.unreadable) {
        protected_targets.push_back("no permission to read " + copy);
      } else if (there->second.stat && there->second.stat->ephemeral) {
        unfit.push_back(copy + " is ephemeral, and may be someone's lock");
      } else if (there->second.stat && !overwrite) {
        conflicts.push_back(copy + " exists, with another value");
      }
    }
    RefuseCopy(Error::kInvalidArgument, unfit, "mend these, or copy the subtrees beside them");
    RefuseCopy(Error::kPermissionDenied, protected_targets, "give --credentials");
    RefuseCopy(Error::kBadVersion, conflicts, "give --overwrite to replace these");
    if (drop_acls) return;
    paths = Await(internal::FindRestricted(source_, std::move(paths)));
    for (std::string& path : paths) path += " has an access list, which its copy would lack";
    RefuseCopy(Error::kInvalidArgument, paths, "give --drop-acls to accept that");
  }

  // Parents go first, since a put makes those that it lacks, and theirs would then conflict.
  void Run() {
    const ProgressScope scope;
    for (const std::vector<std::string>& level : ByDepth(wanted_)) {
      for (auto next = level.begin(); next != level.end();) {
        std::vector<std::string> some;
        for (std::size_t bytes = 0;
             next != level.end() && bytes < kCopyRoundBytes && some.size() < 4 * kReadsInFlight;) {
          bytes += wanted_.at(*next).size;
          some.push_back(*next++);
        }
        CopySome(some);
        if (next != level.end()) scope.progress->Update("copying", copied_, wanted_.size());
      }
    }
  }

  std::size_t copied() const { return copied_; }
  std::size_t unchanged() const { return unchanged_; }
  const std::vector<std::string>& ephemerals() const { return ephemerals_; }
  const std::vector<std::string>& unreadable() const { return unreadable_; }

 private:
  bool Needs(const std::string& path, const TreeNode& node) {
    if (!node.stat || !internal::IsData(path)) return false;
    if (node.stat->ephemeral && path != from_) {
      ephemerals_.push_back(path);
      return false;
    }
    const std::string copy = Rebase(path, from_, to_);
    if (copy == "/") return node.size != 0;
    const auto there = present_.find(copy);
    const bool same = there != present_.end() && there->second.stat &&
                      !there->second.stat->ephemeral && there->second.digest == node.digest;
    if (same) ++unchanged_;
    return !same;
  }

  void CopySome(const std::vector<std::string>& paths) {
    std::vector<std::pair<std::string, std::string>> puts;
    Pipeline(
        paths.size(), paths.size(), [&](std::size_t i) { return source_.Get(paths[i]); },
        [&](std::size_t i, Result<std::optional<Record>> record) {
          if (ErrorOf(record) == Error::kPermissionDenied) return unreadable_.push_back(paths[i]);
          Must(record.status());
          if (*record) puts.emplace_back(Rebase(paths[i], from_, to_), std::move((*record)->value));
        });
    const auto put = [&](std::size_t i) {
      const auto there = present_.find(puts[i].first);
      PutOptions options = {.if_absent = there == present_.end() || !there->second.stat};
      if (!options.if_absent) options.if_version = there->second.stat->version;
      return target_.Put(puts[i].first, std::move(puts[i].second), options);
    };
    absl::Status failed;
    Pipeline(puts.size(), puts.size(), put, [&](std::size_t /*i*/, const Result<Written>& written) {
      failed.Update(written.status());
      if (written.ok()) ++copied_;
    });
    if (failed.ok()) return;
    Must(Annotate(failed, fmt::format("stopped after {} of {} records, and can be run again",
                                      internal::FormatCount(copied_),
                                      internal::FormatCount(wanted_.size()))));
  }

  const Store& source_;
  const Store& target_;
  const std::string from_;
  const std::string to_;
  const bool recursive_;
  RecordTree wanted_;
  RecordTree present_;
  std::vector<std::string> ephemerals_;
  std::vector<std::string> unreadable_;
  std::size_t copied_ = 0;
  std::size_t unchanged_ = 0;
};

}  // namespace

void Copy(Context& context, const Arguments& arguments) {
  const std::string from = RootOf(arguments, 0);
  const std::string to = RootOf(arguments, 1);
  const bool recursive = arguments.Has("recursive");
  if (internal::IsPrivate(from)) Refuse(from + " belongs to the library, and cannot be copied");
  if (!recursive && from == "/") Refuse("the root is not a record; give -r");
  if (!recursive || to != "/") Must(internal::MakePut(to, "", {}).status());
  const std::optional<std::string> url = arguments.Text("to");
  const bool one_store = !url || Must(Url::Parse(*url)) == Must(Url::Parse(context.url()));
  const bool nested = internal::IsWithin(from, to) || internal::IsWithin(to, from);
  if (one_store && (recursive ? nested : from == to)) {
    Refuse(fmt::format("cannot copy {} to {}, since they overlap", from, to));
  }
  // An open transaction refuses a writer, and must refuse this command whichever store it writes.
  const Store& source = one_store || context.transaction() ? context.Writer() : context.Reader();
  const Store target = one_store ? source : Must(Open(*url, context.options()));

  TreeCopy copy(source, target, arguments);
  copy.Plan(arguments.Has("overwrite"), arguments.Has("drop-acls"));
  copy.Run();
  Json object = Json::Object().Set("records", copy.copied()).Set("unchanged", copy.unchanged());
  object.Set("ephemeral", Json::Array(copy.ephemerals()));
  const absl::Status shortfall = ReportUnreadable(object, copy.unreadable());
  const std::string summary =
      fmt::format("copied: {}; the same already: {}; left out as ephemeral: {}\n",
                  internal::FormatCount(copy.copied()), internal::FormatCount(copy.unchanged()),
                  internal::FormatCount(copy.ephemerals().size()));
  context.Conclude(std::move(object), recursive ? summary : "", shortfall);
}

}  // namespace metastore::cli
