# It links the shared library, as the tests of a backend from outside the project do.
test('memory', executable('memory_test', 'memory_test.cc', include_directories: includes,
  dependencies: [metastore_dep, suites_dep, dependency('gtest_main', include_type: 'system')]))
test('cluster', executable('cluster_test', 'cluster_test.cc', dependencies: test_deps))

if have_rocksdb
  test('rocksdb', executable('rocksdb_test', 'rocksdb_test.cc',
    cpp_args: '-DFIXTURE_FOLDER="@0@"'.format(meson.current_source_dir() / 'format1'),
    dependencies: test_deps + [suites_dep]))
endif
