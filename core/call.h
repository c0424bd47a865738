// A call on its way from a Store or a recipe to the Dispatcher.
#pragma once

#include <metastore/backend.h>
#include <metastore/store.h>

#include <functional>
#include <list>
#include <map>
#include <memory>
#include <variant>

#include "core/tenure.h"

namespace metastore::internal {

struct WriteCall {
  explicit WriteCall(Write what) : write(std::move(what)) {}

  Write write;
  std::optional<Duration> timeout;
  // If set, the write is sent only while this lasts, and otherwise fails with kSessionLost.
  std::shared_ptr<const Tenure> tenure;
  // If set, it is asked just before the write is sent. An error fails the write unsent.
  std::function<absl::Status()> precondition;
};

// Checks a user's write against the rules in store.h, and gives the call for it.
absl::StatusOr<WriteCall> MakePut(std::string_view path, std::string value,
                                  const PutOptions& options);
absl::StatusOr<WriteCall> MakeDelete(std::string_view path, const DeleteOptions& options);

struct Call {
  using Queue = std::list<std::shared_ptr<Call>>;
  struct Ready {
    Promise<void> promise;
  };
  struct Get {
    Promise<std::optional<Record>> promise;
  };
  struct Children {
    Promise<std::vector<std::string>> promise;
  };
  // A put, or a delete from inside the library.
  struct Submit {
    Promise<Written> promise;
  };
  struct Delete {
    Promise<void> promise;
  };

  template <typename Kind>
  Call(Kind kind, WriteCall what) : reply(std::move(kind)), request(std::move(what)) {}

  const std::string& path() const { return request.write.path; }
  bool writes() const {
    return std::holds_alternative<Submit>(reply) || std::holds_alternative<Delete>(reply);
  }

  std::variant<Ready, Get, Children, Submit, Delete> reply;
  // A read uses only its path and timeout.
  WriteCall request;
  bool fresh = false;
  // What Admission counted, for a user's call.
  std::optional<std::size_t> charge;

 private:
  friend class Dispatcher;
  bool done = false;
  bool sent = false;
  bool has_turn = false;
  Time arrived;
  std::multimap<Time, Call*>::iterator deadline;
  Queue* queue = nullptr;
  Queue::iterator position;
};

}  // namespace metastore::internal
