#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "core/store_core.h"
#include "core/wait_list.h"
#include "locks/store_fence.h"

namespace metastore::internal {

class LockBase;

// The guarded writes of one lock. It finds out under what condition the server may apply them, and
// sends them in the order of their calls. The condition is a guard on the lock's record, or on
// other backends a fence (see fence_note.h).
//
// A condition can go out of date while the lock stays held: a migration leads to another kind of
// backend, or the store's fence is closed on account of another lock. A write that is refused for
// such a reason has changed nothing, and waits again in its old place. Belongs to the loop.
class GuardedWrites {
 public:
  explicit GuardedWrites(LockBase& lock) : lock_(lock) {}

  // `token` is the one under which the caller decided on the write.
  Future<Written> Add(WriteCall call, std::optional<Token> token);

  // Call when the lock is suspended or lost. Stops the writes that are on their way under a fence.
  void Revoke();

  // Call when the lock has ended. Takes its fence out of the note, so that the next holder need not
  // close it.
  void Stop();

  // Whether a write is in flight, even one whose caller has timed out, or the note is being left.
  bool busy() const { return in_flight_ > 0 || leaving_note(); }
  bool leaving_note() const { return stopped_ && entry_.has_value(); }
  // Completes when it is not busy.
  Future<void> Idle();

 private:
  // Numbers the writes in the order of their calls.
  using Turn = std::uint64_t;

  struct Pending {
    Pending(EventLoop& loop, WriteCall what) : call(std::move(what)), timer(loop) {}

    WriteCall call;
    std::optional<Token> token;
    Time deadline;
    Timer timer;
    Promise<Written> promise;
  };

  // What this holder has put in the lock's note, or may have.
  struct NoteEntry {
    std::string record;
    Token token = 0;
    // Set once the note surely has it.
    FenceName fence;
  };

  void Wait(Turn turn, std::shared_ptr<Pending> write);
  Background Run();
  Future<void> SendWaiting();
  Future<void> EnterNote(Token token, Time deadline);
  Future<void> LeaveNote();
  Background Send(Turn turn, std::shared_ptr<Pending> write, std::optional<Guard> guard);
  Future<void> Outwait(std::string path, std::shared_ptr<const Tenure> tenure);
  void Fail(Turn first, Turn last, const absl::Status& error);
  absl::Status CheckStillHeld(std::optional<Token> token) const;
  bool IsUpToDate(const FenceName& fence) const;

  LockBase& lock_;
  Turn last_turn_ = 0;
  std::map<Turn, std::shared_ptr<Pending>> waiting_;
  bool running_ = false;
  bool stopped_ = false;

  int in_flight_ = 0;
  // The fence of the latest write that was sent; null if it had a guard.
  FenceName last_fence_;
  WaitList<> awaiting_answers_;
  WaitList<> awaiting_idle_;

  std::optional<NoteEntry> entry_;
  // A write under a fence got no answer, and may land for as long as that fence is open.
  bool unanswered_ = false;
};

}  // namespace metastore::internal
