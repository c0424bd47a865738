// The process's signals and standard streams. Every wait here ends when a signal comes.
#pragma once

#include <string>
#include <string_view>

namespace metastore::cli {

// From now on SIGINT, SIGTERM and SIGHUP only ask the command to end, so that it can release what
// it holds. Asking again, a second or more later, ends the process at once.
void CatchSignals();

// Lets those signals and a closed pipe end the process again, before a blocking call that holds
// nothing to release.
void ReleaseSignals();

// The signal that asked, or 0. A closed standard output counts as SIGPIPE.
int PendingSignal();

struct CaughtSignal {
  int number = 0;
  // The terminal sent it, so the whole foreground process group has it already.
  bool from_terminal = false;
};

// Clears the request, for a command that goes on.
CaughtSignal TakeSignal();

// Throws the Failure of a command that a signal has cut short.
[[noreturn]] void FailInterrupted();

// Tells the main thread that something has happened, and stays set. Thread-safe.
class Latch {
 public:
  Latch();
  ~Latch();
  Latch(const Latch&) = delete;
  Latch& operator=(const Latch&) = delete;

  void Set() const;
  bool is_set() const;
  int descriptor() const { return descriptor_; }

 private:
  int descriptor_;
};

// Waits until `descriptor` or `other` is readable. False if a signal is pending instead.
bool WaitReadable(int descriptor, int other = -1);

void WaitForSignal();
// Waits for a signal, or for the reader of standard output to go away.
void WaitWhileRead();

// Writes to standard output without buffering. Thread-safe. If it cannot, a signal is pending.
void WriteOutput(std::string_view bytes);
// Throws Failure if output was lost, unless that was because its reader had gone.
void CheckOutput();

// Prints "metastore: MESSAGE" on standard error, without control characters. Thread-safe.
void Complain(std::string_view message);

// The next bytes of standard input; empty at its end. Throws Failure, at a signal too.
std::string ReadInput();

}  // namespace metastore::cli
