# Against the shared library, as a C program would be.
test('capi', executable('capi_test',
  'arguments_test.cc', 'closing_test.cc', 'coordination_test.cc', 'records_test.cc',
  include_directories: includes,
  dependencies: [metastore_c_dep, dependency('gtest_main', include_type: 'system')] + gtest_deps))
