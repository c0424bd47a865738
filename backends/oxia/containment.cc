#include "backends/oxia/containment.h"

#include <functional>
#include <set>
#include <utility>

namespace metastore::internal::oxia {

void Containment::Start() { keys_.DivertWrites(std::bind_front(&Containment::Write, this)); }

void Containment::Stop() {
  keys_.DivertWrites(nullptr);
  if (current_.empty() || router_.stopped()) return;
  router_.Track(fences_.Close(std::exchange(current_, "")));
}

Future<std::vector<Result<Meta>>> Containment::Write(std::vector<Mutation> mutations) {
  std::vector<std::size_t> contained;
  for (std::size_t i = 0; i < mutations.size(); ++i) {
    if (!mutations[i].fence && !mutations[i].ephemeral) contained.push_back(i);
  }
  if (!contained.empty()) {
    const auto fence = co_await CurrentFence();
    if (!fence.ok()) co_return std::vector<Result<Meta>>(mutations.size(), fence.status());
    for (const std::size_t i : contained) mutations[i].fence = *fence;
  }
  std::vector<FencePtr> fences;
  fences.reserve(mutations.size());
  for (const Mutation& mutation : mutations) fences.push_back(mutation.fence);

  auto results = co_await keys_.Send(std::move(mutations));
  // A lock's fence is closed like ours if its write went unanswered. The lock then opens another.
  std::set<std::string> spent;
  for (std::size_t i = 0; i < fences.size(); ++i) {
    if (fences[i] && ErrorOf((*results)[i]) == Error::kOutcomeUnknown)
      spent.insert(fences[i]->name);
  }
  for (const std::size_t i : contained) {
    if (ErrorOf((*results)[i]) != Error::kFenced) continue;
    // The caller knows of no fence. It tries again, under the next.
    (*results)[i] = MakeError(Error::kUnavailable, "a fence was replaced");
    spent.insert(fences[i]->name);
  }
  for (const std::string& name : spent) (co_await CloseSurely(name)).IgnoreError();
  co_return std::move(results);
}

Future<FencePtr> Containment::CurrentFence() {
  (co_await opening_.Enter()).IgnoreError();
  absl::Status status;
  if (!fences_.Find(current_)) {
    auto name = co_await fences_.Open();
    status = name.status();
    current_ = std::move(name).value_or("");
  }
  const FencePtr fence = fences_.Find(current_);
  opening_.Leave();
  METASTORE_CO_CHECK(status);
  if (!fence) co_return MakeError(Error::kUnavailable, "a shard was split");
  co_return fence;
}

// Completes once the fence is closed or the session is over.
Future<void> Containment::CloseSurely(std::string name) {
  Backoff backoff(kRequestRetry);
  while (true) {
    absl::Status status = co_await fences_.Close(name);
    if (status.ok()) co_return status;
    if (ErrorOf(status) == Error::kUnavailable) {
      status = co_await router_.Pause(backoff.Next(router_.loop()));
    }
    if (!status.ok()) co_return router_.End(MessageOf(status));
  }
}

}  // namespace metastore::internal::oxia
