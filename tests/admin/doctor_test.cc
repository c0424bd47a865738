// The checks of servers are in tests/cli/doctor_test.py.
#include "admin/doctor.h"

#include "tests/locks/fixture.h"

namespace metastore::testing {
namespace {

class DoctorTest : public SimulatedTest {
 protected:
  std::vector<std::string> ChecksFailedBy(const Server& store) {
    Options options;
    options.read_only = true;
    Client& doctor = cluster.AddClient("doctor-" + std::to_string(++runs_), store.url(), options);
    const Diagnosis diagnosis = Take(internal::Examine(doctor.store()));
    std::vector<std::string> checks;
    for (const Finding& finding : diagnosis.findings) checks.push_back(finding.check);
    return checks;
  }

 private:
  int runs_ = 0;
};

TEST_P(DoctorTest, AMoveIsStuckInItsTargetOnlyOnceItsCoordinatorIsGone) {
  Take(alice.store().Put("/a", "1"));
  Server& target = cluster.AddServer("target", Scope::kSession);
  Client& process = cluster.AddProcess("operator");
  const Migrator migrator = *Migrator::Open(server.url(), process.options());
  const Interception copy =
      cluster.Intercept(Match().To(target).Puts().At("/a"), Fault::kHoldRequest);
  migrator.Start(target.url()).Detach();
  ASSERT_TRUE(cluster.RunUntil([&] { return copy.count() == 1; }));
  EXPECT_THAT(ChecksFailedBy(server), IsEmpty());
  EXPECT_THAT(ChecksFailedBy(target), IsEmpty());

  cluster.Kill(process);
  cluster.Advance(2min);
  EXPECT_THAT(ChecksFailedBy(target), ElementsAre("stuck_move"));
  Take(Migrate(server, target));
  EXPECT_THAT(ChecksFailedBy(server), IsEmpty());
  EXPECT_THAT(ChecksFailedBy(target), IsEmpty());
}

METASTORE_UNDER_BOTH_SCOPES(DoctorTest);

}  // namespace
}  // namespace metastore::testing
