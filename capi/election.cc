// Standing for election, and following one.
#include "capi/election_waits.h"
#include "capi/receiver.h"
#include "core/text.h"

using namespace metastore;
using namespace metastore::capi;

namespace {

static_assert(METASTORE_FOLLOWING == Ordinal(Role::kFollowing));

void FillLeadership(Outcome& outcome, const Leadership& now) {
  outcome.state = Ordinal(now.role);
  outcome.token = now.token;
  outcome.SetValue(now.leader);
}

auto ForwardLeadership(const Listener& listener) {
  return [listener](const Leadership& now) {
    auto event = std::make_unique<Outcome>();
    FillLeadership(*event, now);
    listener.Send(std::move(event));
  };
}

}  // namespace

metastore_result_t* metastore_stand(metastore_store_t* store, const char* path, const void* value,
                                    size_t value_size, const metastore_receiver_t* then) {
  return Call(
      store, then,
      [&](metastore_store& open) {
        return Election(open.store, Path(path)).Stand(Value(value, value_size));
      },
      [origin = OriginOf(store)](Outcome& outcome, Candidate candidate) {
        outcome.candidate = new metastore_candidate{
            origin, std::make_shared<ElectionWaits>(origin.core), std::move(candidate)};
      });
}

metastore_result_t* metastore_leader(metastore_store_t* store, const char* path,
                                     const metastore_call_options_t* options,
                                     const metastore_receiver_t* then) {
  return Call(
      store, then,
      [&](metastore_store& open) { return open.locks.Read(Path(path), ForRead(options)); },
      [asked = std::string(path ? path : "")](Outcome& outcome, std::optional<std::string> value) {
        if (value) return outcome.SetValue(*std::move(value));
        outcome.SetError(MakeError(Error::kNotFound, "no one holds " + internal::Quote(asked)));
      });
}

metastore_result_t* metastore_observe(metastore_store_t* store, const char* path,
                                      const metastore_receiver_t* listener,
                                      const metastore_receiver_t* then) {
  return ListenThen(store, listener, then, [&](metastore_store& open, const Listener& to) {
    return Election(open.store, Path(path)).Observe(ForwardLeadership(to));
  });
}

int64_t metastore_candidate_token(const metastore_candidate_t* candidate) {
  return candidate ? candidate->candidate.ValidToken().value_or(0) : 0;
}

metastore_result_t* metastore_candidate_leadership(const metastore_candidate_t* candidate) {
  const auto fill = [&](Outcome& outcome) {
    FillLeadership(outcome, Opened(candidate).candidate.leadership());
  };
  return Answer(fill).release();
}

metastore_result_t* metastore_candidate_on_change(metastore_candidate_t* candidate,
                                                  const metastore_receiver_t* listener) {
  return Listen(candidate, listener, [](metastore_candidate& open, const Listener& to) {
    return open.candidate.OnChange(ForwardLeadership(to));
  });
}

metastore_result_t* metastore_candidate_elected(metastore_candidate_t* candidate, int64_t wait_ms,
                                                const metastore_call_options_t* options,
                                                const metastore_receiver_t* then) {
  return Call(
      candidate, then,
      [&](metastore_candidate& open) {
        const CallOptions given(options, kTakesCancel);
        return open.waits->Add(open.candidate, WaitLimit(wait_ms), given.cancel());
      },
      [](Outcome& outcome, Token token) { outcome.token = token; });
}

metastore_result_t* metastore_candidate_resign(metastore_candidate_t* candidate,
                                               const metastore_receiver_t* then) {
  return Call(candidate, then, [](metastore_candidate& open) { return open.candidate.Resign(); });
}

void metastore_candidate_close(metastore_candidate_t* candidate) { delete candidate; }
