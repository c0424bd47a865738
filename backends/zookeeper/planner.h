#pragma once

#include <absl/status/status.h>

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "backends/zookeeper/protocol.h"

namespace metastore::internal::zk {

// Turns writes into multis, ZooKeeper's all-or-nothing requests. It only decides; Writer does the
// talking:
//
//   until done():  read Questions() and Learn(), if there are any
//                  commit Plan() and Digest() the verdict
class Planner {
 public:
  struct Setting {
    SessionId session = 0;
    std::size_t acl_bytes = 0;
    // The server's path of the record whose set gives a multi's zxid.
    std::string stamp;
    // Guess that an unconditional put has no record yet.
    bool expect_absent = false;
    // Read the parent of each sequential put first, since some sequence has been seen to be full.
    bool check_sequences = false;
  };

  // What Writer must do after a verdict, before the next plan.
  struct Chore {
    bool restore_stamp = false;
    // Use up this many sequence numbers below the server's path `parent`: their names are taken.
    std::int64_t skip_numbers = 0;
    std::string parent = {};
  };

  virtual ~Planner() = default;

  virtual bool done() const = 0;

  // The server's paths to read before the next plan. The read must be fresh, unless a verdict has
  // just shown the server to be up to date.
  virtual std::vector<std::string> Questions() const = 0;
  virtual void Learn(const std::vector<std::string>& paths, const std::vector<Node>& nodes) = 0;

  // The next multi. It refers to values that the planner holds. It is over `budget` bytes only if
  // it cannot shrink.
  virtual std::vector<Op>& Plan(std::size_t budget) = 0;
  // At most the size of its request, and whether a smaller budget would make that smaller.
  virtual std::size_t plan_bytes() const = 0;
  virtual bool plan_can_shrink() const = 0;
  virtual bool plan_uses_stamp() const = 0;
  // Makes later plans leave this much room for each create's access list. False if they did.
  virtual bool AllowForAcls(std::size_t bytes) = 0;
  virtual Chore Digest(Verdict verdict) = 0;

  // Fails the writes of the plan.
  virtual void FailPlan(const absl::Status& error) = 0;
  // Fails those of them that create a record.
  virtual void FailCreates(const absl::Status& error, bool only_ephemeral) = 0;
  // Fails every write that is still open. None of them is on its way.
  virtual void FailRest(const absl::Status& error) = 0;
};

}  // namespace metastore::internal::zk
