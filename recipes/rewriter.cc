#include "recipes/rewriter.h"

#include <fmt/core.h>

#include <chrono>
#include <utility>

#include "core/text.h"

namespace metastore::internal {
namespace {

using std::chrono_literals::operator""ms;

// One edit, from its first read to its outcome.
class Attempt {
 public:
  Attempt(StoreCore& core, std::string path, Edit edit, InDoubt in_doubt)
      : core_(core),
        path_(std::move(path)),
        edit_(std::move(edit)),
        in_doubt_(in_doubt),
        deadline_(core.loop()->Now() + core.options().timeout) {}

  Future<std::optional<Record>> Run() {
    Result<std::optional<Record>> outcome = co_await Retry();
    if (outcome.ok() || !doubt_) co_return outcome;
    // Any other error would promise that nothing was written.
    co_return Unsettled(
        fmt::format("the update of {} may have been applied; read it to find out", path_),
        outcome.status());
  }

 private:
  Future<std::optional<Record>> Retry() {
    Backoff backoff(kConflictRetry);
    while (Left() > Duration::zero()) {
      const ReadOptions options{.fresh = true, .timeout = Left()};
      const Result<std::optional<Record>> found = co_await core_.Get(path_, options);
      METASTORE_CO_CHECK(found);
      const absl::StatusOr<bool> needed = Prepare(*found);
      METASTORE_CO_CHECK(needed);
      if (!*needed) co_return found;
      if (Left() <= Duration::zero()) break;

      const Result<Written> written = co_await Send();
      if (written.ok()) co_return Record{std::move(value_), written->stat};
      const Error error = ErrorOf(written);
      if (error != Error::kBadVersion && error != Error::kOutcomeUnknown)
        co_return written.status();
      doubt_ = doubt_ || error == Error::kOutcomeUnknown;
      const absl::Status slept = co_await core_.Sleep(backoff.Next(*core_.loop()));
      METASTORE_CO_CHECK(slept);
    }
    co_return MakeError(Error::kTimeout,
                        fmt::format("could not update {} within {}, as the store is slow or other "
                                    "writers keep changing it",
                                    path_, FormatDuration(core_.options().timeout)));
  }

  // Chooses what to write over `found`. False if there is no need.
  absl::StatusOr<bool> Prepare(const std::optional<Record>& found) {
    // The write in doubt has not landed. It still may, but only one can win the version that both
    // compare. Absence proves nothing: the record may have come and gone.
    if (doubt_ && found && basis_ && found->stat.revision == basis_->revision) return true;

    if (doubt_ && in_doubt_ == InDoubt::kGiveUp) return LostReply();
    absl::StatusOr<std::optional<std::string>> next = edit_(found);
    if (!next.ok()) return next.status();
    if (!*next) return false;
    if (doubt_ && in_doubt_ == InDoubt::kCheck) return LostReply();
    value_ = **std::move(next);
    basis_ = found ? std::optional(found->stat) : std::nullopt;
    return true;
  }

  Future<Written> Send() {
    PutOptions options{.if_absent = !basis_, .timeout = Left()};
    if (basis_) options.if_version = basis_->version;
    absl::StatusOr<WriteCall> call = MakePut(path_, value_, options);
    if (!call.ok()) return Future<Written>::Ready(call.status());
    return core_.Submit(*std::move(call));
  }

  static absl::Status LostReply() {
    return MakeError(Error::kOutcomeUnknown, "its reply was lost");
  }
  Duration Left() const { return deadline_ - core_.loop()->Now(); }

  StoreCore& core_;
  const std::string path_;
  const Edit edit_;
  const InDoubt in_doubt_;
  const Time deadline_;
  // The latest write, and the state that it expected to replace.
  std::string value_;
  std::optional<Stat> basis_;
  bool doubt_ = false;
};

}  // namespace

Future<std::optional<Record>> Rewriter::Rewrite(std::string path, Edit edit, InDoubt in_doubt) {
  const auto self = shared_from_this();
  Attempt attempt(*core_, path, std::move(edit), in_doubt);
  // Those ahead have earlier deadlines, so the turn comes in time.
  const auto turns = turns_.try_emplace(path).first;
  const absl::Status entered = co_await turns->second.Enter();
  METASTORE_CO_CHECK(entered);
  Result<std::optional<Record>> outcome = co_await attempt.Run();
  turns->second.Leave();
  if (turns->second.idle()) turns_.erase(turns);
  co_return outcome;
}

}  // namespace metastore::internal
