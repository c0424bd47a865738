suites_gtest_deps = [
  dependency('gtest', include_type: 'system'),
  dependency('gmock', include_type: 'system'),
]

# Apart, so that other tests can use it without the suites.
fixture_lib = static_library('fixture', 'fixture.cc',
  include_directories: includes, dependencies: common_deps + suites_gtest_deps)

suites_lib = static_library('metastore-suites',
  'backend.cc', 'bare_session.cc', 'coordination.cc', 'fences.cc',
  'locks.cc', 'recipes.cc', 'records.cc', 'sessions.cc',
  'lock_paths.cc', 'transactions.cc',
  link_whole: fixture_lib,
  include_directories: includes, dependencies: common_deps + suites_gtest_deps, install: true)

# Nothing refers to the tests, so a plain link would drop them.
suites_dep = declare_dependency(
  link_whole: suites_lib, include_directories: public_includes,
  dependencies: common_deps + suites_gtest_deps)
meson.override_dependency('metastore-suites', suites_dep)
