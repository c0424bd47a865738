// Enough ephemeral records that a migration has them copied before its pause, and changes that
// outdate those copies. The other workloads' locks are then copied early too.
#include <fmt/core.h>

#include <set>

#include "tests/sim/simulation.h"

namespace metastore::simulation {
namespace {

class EphemeralWorkload final : public Workload {
 public:
  using Workload::Workload;

  Future<void> Work(Actor& actor) override {
    std::vector<std::string> own;
    std::vector<Future<Written>> puts;
    for (int i = 0; i < kRecordsEach; ++i) {
      own.push_back(fmt::format("{}/{}/r{}", kRoot, actor.name(), i));
      puts.push_back(actor.store().Put(own.back(), "", {.ephemeral = true}));
    }
    for (std::size_t i = 0; i < puts.size(); ++i) {
      Future<Written> put = std::move(puts[i]);
      const auto written = co_await put;
      if (!sim_.Succeeded(actor, "put", written.status())) doubtful_.insert(own[i]);
    }
    own.resize(4);
    while (sim_.Busy(actor)) {
      if (sim_.OneIn(2)) {
        (void)co_await ChangeShared(actor);
      } else {
        (void)co_await ChangeOwn(actor, &sim_.Pick(own));
      }
      (void)co_await sim_.Sleep(actor, sim_.UpTo(std::chrono::milliseconds(100)));
    }
    co_return absl::OkStatus();
  }

  // After the final check a fault can end a session in either store, or let a late write land.
  void OnCommit(const Actor& /*coordinator*/) override {
    const testing::Server& source = *std::exchange(home_, &sim_.store());
    if (std::ranges::any_of(sim_.actors(), &Actor::straggles)) return;
    std::vector<std::string> paths = source.Paths(kRoot);
    for (std::string& path : home_->Paths(kRoot)) paths.push_back(std::move(path));
    for (const std::string& path : paths) {
      if (sim_.faulty() && MayDiffer(source.Read(path), home_->Read(path))) continue;
      const std::string original = Show(source, path);
      const std::string copy = Show(*home_, path);
      if (original != copy) sim_.Fail(fmt::format("{} was {}, and is {}", path, original, copy));
    }
  }

  std::string Unsettled() override {
    for (const std::string& path : deleted_) {
      if (!doubtful_.contains(path) && sim_.store().Read(path)) return path + " has come back";
    }
    return "";
  }

 private:
  static constexpr const char* kRoot = "/ephemeral";
  static constexpr int kRecordsEach = 40;

  // An ephemeral record may have ended in one store alone, and a former member's copy may have made
  // empty parents. Nothing excuses the loss of a persistent record.
  static bool MayDiffer(const std::optional<Record>& original, const std::optional<Record>& copy) {
    if (original) return !copy && original->stat.ephemeral;
    return !copy || copy->stat.ephemeral || copy->value.empty();
  }

  static std::string Show(const testing::Server& server, const std::string& path) {
    const std::optional<Record> record = server.Read(path);
    return record ? fmt::format("'{}' of '{}'", record->value, server.OwnerOf(path)) : "absent";
  }

  // Equal values, so that only its owner tells one record from the next.
  Future<void> ChangeShared(Actor& actor) {
    const std::string path = fmt::format("{}/shared/r{}", kRoot, sim_.Below(3));
    if (sim_.OneIn(2)) {
      const absl::Status deleted = co_await actor.store().Delete(path);
      sim_.Succeeded(actor, "delete " + path, deleted, {Error::kNotFound});
      co_return absl::OkStatus();
    }
    const PutOptions options{.if_absent = true, .ephemeral = !sim_.OneIn(5)};
    const auto written = co_await actor.store().Put(path, "", options);
    sim_.Succeeded(actor, "create " + path, written.status(), {Error::kBadVersion});
    co_return absl::OkStatus();
  }

  // Rewrites or deletes the record. A deleted one may give way to a parent, and then `path`
  // changes.
  Future<void> ChangeOwn(Actor& actor, std::string* path) {
    if (sim_.OneIn(3)) {
      const absl::Status status = co_await actor.store().Delete(*path);
      if (sim_.Succeeded(actor, "delete " + *path, status, {Error::kNotFound})) {
        deleted_.insert(*path);
      }
      co_return absl::OkStatus();
    }
    const bool as_parent =
        deleted_.erase(*path) != 0 && !doubtful_.contains(*path) && sim_.OneIn(3);
    PutOptions options;
    options.ephemeral = !as_parent;
    options.sequential = as_parent && sim_.OneIn(2);
    const std::string name = as_parent ? *path + "/child" : *path;
    if (as_parent) *path += "x";
    const std::string value = std::to_string(sim_.Below(2));
    const auto written = co_await actor.store().Put(name, value, options);
    if (!sim_.Succeeded(actor, "put " + name, written.status())) doubtful_.insert(name);
    co_return absl::OkStatus();
  }

  const testing::Server* home_ = &sim_.store();
  // Paths whose owner's last write was a delete, and those with a put that may land at any time.
  std::set<std::string> deleted_;
  std::set<std::string> doubtful_;
};

}  // namespace

std::unique_ptr<Workload> EphemeralRecords(Simulation& sim) {
  return std::make_unique<EphemeralWorkload>(sim);
}

}  // namespace metastore::simulation
