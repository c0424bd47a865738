// Whether a store is one that the data has come from. Only such a store may be replaced.
#pragma once

#include <memory>
#include <optional>

#include "migration/operator/operator.h"
#include "migration/versions.h"

namespace metastore::internal {

// The attempt that has filled `store`, by its table of versions, which every move saves before it
// commits. If it is empty, the store has no ancestors, whatever its marker and its history say: a
// client that is forwarded to a wiped store writes those again.
Future<std::string> LastMoveInto(std::shared_ptr<Session> store);

// What the move out of a store has copied; nullopt if its table of versions is no longer there.
using CopiedRecords = std::optional<std::unordered_map<PathKey, Lineage>>;

// `next` is the store to which the one with `control` forwards.
Future<CopiedRecords> ReadCopiedRecords(std::shared_ptr<Session> next, Control control);

// The store that has moved keeps an account of its own, since `next` may not last until a move
// back. If that fails, it takes back what it has saved.
//   kOverloaded: the account would leave `store` with little room.
Future<void> SaveCopiedRecords(std::shared_ptr<Session> next, std::shared_ptr<Session> store,
                               Control control);
Future<CopiedRecords> ReadSavedRecords(std::shared_ptr<Session> store, std::string attempt);

// Likewise for the value of its root, which no table has. The second gives that record's version if
// it has not been written since.
Future<void> SaveCopiedRoot(std::shared_ptr<Session> next, std::shared_ptr<Session> store,
                            std::string attempt);
Future<std::optional<Version>> FindCopiedRoot(std::shared_ptr<Session> store, std::string attempt);

// Proves that the store whose records are `old` is an ancestor of `source`, whose
// records are `live` and hold the caller's claim. It goes by the ids of attempts and never by URLs,
// which can have many spellings and can come to name another store.
//   kMigrationFailed: it is not one.
Future<CopiedRecords> ProveAncestor(std::shared_ptr<Operator> op, std::shared_ptr<Session> source,
                                    Control live, Control old);

}  // namespace metastore::internal
