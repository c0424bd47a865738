# What it checks is the API and the shared library, so the sanitizers need not see it.
if get_option('b_sanitize') == 'none'
  test('release_0_1', executable('release_0_1_test',
    'backend_test.cc', 'cluster_test.cc', 'locks_test.cc', 'migration_test.cc', 'recipes_test.cc',
    'store_test.cc',
    dependencies: [metastore_dep, dependency('gtest_main', include_type: 'system')]))
endif
