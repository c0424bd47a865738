# For test programs that start real servers.
launcher_dep = declare_dependency(link_with: static_library('launcher', 'launched_server.cc',
  include_directories: includes, dependencies: common_deps))

# For CheckFailover and the suites' helpers.
failover_dep = declare_dependency(
  link_with: [
    static_library('failover', 'failover.cc',
      include_directories: includes, dependencies: common_deps + gtest_deps),
    fixture_lib,
  ],
  dependencies: launcher_dep)
