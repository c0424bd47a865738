// The backend of stores inside the process: `memory:` and `rocksdb:`.
#pragma once

#include <metastore/backend.h>

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "backends/memory/journal.h"
#include "backends/memory/tree.h"
#include "core/fork.h"

namespace metastore::internal {

// The data that the stores of one name share, whatever their loops.
class LocalStore {
 public:
  LocalStore(Tree tree, std::unique_ptr<Journal> journal);
  ~LocalStore();

 private:
  friend class LocalBackend;
  class Inbox;
  struct Watcher {
    WatchSet paths;
    std::shared_ptr<Inbox> inbox;
  };

  // Stores and reports what the tree has changed, then calls `done`. Needs the mutex.
  void Publish(Journal::Done done);

  ForkSafeMutex mutex_;
  Tree tree_;
  std::map<SessionId, Watcher> sessions_;
  std::int64_t published_version_;
  std::unique_ptr<Journal> journal_;
};

// Its session lasts until it is closed: it cannot outlive its client, so it needs no timeout.
class LocalBackend : public Backend {
 public:
  LocalBackend(BackendContext context, Scope scope);
  ~LocalBackend() override;

  Future<void> Heartbeat() override;
  Future<std::vector<Result<std::optional<Record>>>> Get(std::vector<std::string> paths,
                                                         bool fresh) override;
  Future<std::vector<std::string>> Children(std::string path, bool fresh) override;
  Future<std::vector<Result<Written>>> Apply(std::vector<Write> writes) override;
  Future<std::vector<Result<std::vector<Written>>>> Commit(std::vector<WriteSet> sets) override;
  Future<void> Scan(std::string path, ScanOptions options, PageHandler handler) override;
  Future<void> Watch(std::string path) override;
  void Unwatch(std::string path) override;
  Future<void> FlushWatches() override;
  Future<std::int64_t> NextSequence(std::string parent) override;
  Future<void> AdvanceSequence(std::string parent, std::int64_t next) override;
  Future<void> RaiseVersions(std::int64_t floor) override;
  Future<std::vector<absl::Status>> CheckRecords(std::vector<RecordSize> records) override;
  Future<std::string> OpenFence() override;
  Future<void> CloseFence(std::string fence) override;
  // A write applies as it is sent, so none of a former member's can be on its way.
  Future<void> ShutOutFormerMembers() override { return Heartbeat(); }
  Future<void> ContainWrites(bool /*contain*/) override { return Heartbeat(); }
  Future<void> ShutOutSession(SessionId session) override;
  Future<void> Close() override;

 protected:
  // What Connect does once it has the store.
  Future<SessionInfo> Join(std::shared_ptr<LocalStore> store);
  // Ends the session, if there is one, and lets go of the store.
  Future<void> Leave();

  const BackendContext& context() const { return context_; }

 private:
  // Runs `work` on the tree, and gives its result once all that it did or saw is stored. A journal
  // that has failed stays so, and only a new session can open it again.
  template <typename T, typename Work>
  Future<T> Run(Work work, Error if_not_stored = Error::kSessionLost);

  BackendContext context_;
  Caller caller_;
  std::shared_ptr<LocalStore> store_;
};

}  // namespace metastore::internal
