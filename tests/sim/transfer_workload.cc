// Transactions that move amounts between accounts. The sum must never change, in any store.
#include <fmt/core.h>
#include <metastore/transaction.h>

#include <algorithm>
#include <array>
#include <map>

#include "tests/sim/simulation.h"

namespace metastore::simulation {
namespace {

class TransferWorkload final : public Workload {
 public:
  using Workload::Workload;

  // Two at once, so that one store's transactions wait for each other.
  Future<void> Work(Actor& actor) override {
    Future<void> other = KeepWorking(actor);
    (void)co_await KeepWorking(actor);
    co_return co_await other;
  }

  void OnWrite(const testing::AppliedWrite& /*write*/) override { changed_ = true; }
  void OnCommit(const Actor& /*coordinator*/) override { changed_ = true; }

  void Check() override {
    lacked_transactions_ = lacked_transactions_ || !sim_.store().traits().transactions;
    if (!std::exchange(changed_, false)) return;
    int sum = 0;
    for (const char* account : kAccounts) sum += BalanceOf(sim_.store().Read(account));
    if (sum != 0) sim_.Fail(fmt::format("the accounts add up to {}", sum));
    for (const auto& [receipt, applied] : known_) {
      if (sim_.store().Read(receipt).has_value() == applied) continue;
      sim_.Fail(receipt + (applied ? " was committed, and is lost" : " had failed, and is there"));
    }
  }

 private:
  static constexpr std::array kAccounts = {"/bank/a", "/bank/b", "/bank/c"};

  static int BalanceOf(const std::optional<Record>& record) {
    return record ? std::stoi(record->value) : 0;
  }

  static CheckOptions Unchanged(const std::optional<Record>& record) {
    return record ? CheckOptions{.if_version = record->stat.version}
                  : CheckOptions{.if_absent = true};
  }

  Future<void> KeepWorking(Actor& actor) {
    while (sim_.Busy(actor)) {
      Future<void> working = sim_.OneIn(4) ? Audit(actor) : Transfer(actor);
      (void)co_await working;
      (void)co_await sim_.Think(actor);
    }
    co_return absl::OkStatus();
  }

  // Each leaves a receipt, which shows whether it applied.
  Future<void> Transfer(Actor& actor) {
    const std::string receipt = fmt::format("/bank/receipts/{}", ++transfers_);
    const std::size_t from = sim_.Below(kAccounts.size());
    const int amount = 1 + static_cast<int>(sim_.Below(9));
    Transaction transaction;
    for (std::size_t side = 0; side < 2; ++side) {
      const char* account = kAccounts[(from + side) % kAccounts.size()];
      const auto record = co_await actor.store().Get(account);
      if (!sim_.Succeeded(actor, "get", record.status())) co_return record.status();
      const CheckOptions unchanged = Unchanged(*record);
      transaction.Put(account, std::to_string(BalanceOf(*record) + (side == 0 ? -amount : amount)),
                      {.if_absent = unchanged.if_absent, .if_version = unchanged.if_version});
    }
    transaction.Put(receipt, actor.name(), {.if_absent = true});
    if (sim_.OneIn(2)) (void)co_await sim_.Think(actor);
    const auto results = co_await actor.store().Commit(transaction);
    const bool applied = Committed(actor, "commit " + receipt, results.status());
    if (FailedOperation(results.status()) == 2) sim_.Fail(receipt + " was sent twice");
    if (ErrorOf(results) != Error::kOutcomeUnknown) known_[receipt] = applied;
    changed_ = true;
    co_return results.status();
  }

  // Reads that a transaction of checks confirms are of one instant.
  Future<void> Audit(Actor& actor) {
    Transaction checks;
    int sum = 0;
    for (const char* account : kAccounts) {
      const auto record = co_await actor.store().Get(account);
      if (!sim_.Succeeded(actor, "get", record.status())) co_return record.status();
      checks.Check(account, Unchanged(*record));
      sum += BalanceOf(*record);
    }
    const auto results = co_await actor.store().Commit(checks);
    if (Committed(actor, "audit", results.status()) && sum != 0) {
      sim_.Fail(fmt::format("{}'s audit found a sum of {}", actor.name(), sum));
    }
    co_return results.status();
  }

  bool Committed(const Actor& actor, const std::string& call, const absl::Status& status) {
    if (ErrorOf(status) == Error::kUnsupported && lacked_transactions_) return false;
    return sim_.Succeeded(actor, call, status, {Error::kBadVersion});
  }

  int transfers_ = 0;
  // By receipt: whether the caller was told that its transfer applied.
  std::map<std::string, bool> known_;
  bool changed_ = false;
  bool lacked_transactions_ = false;
};

}  // namespace

std::unique_ptr<Workload> Transfers(Simulation& sim) {
  return std::make_unique<TransferWorkload>(sim);
}

}  // namespace metastore::simulation
