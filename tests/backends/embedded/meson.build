test('memory', executable('memory_test', 'memory_test.cc', dependencies: test_deps + [suites_dep]))
test('cluster', executable('cluster_test', 'cluster_test.cc', dependencies: test_deps))

if have_rocksdb
  test('rocksdb', executable('rocksdb_test', 'rocksdb_test.cc',
    cpp_args: '-DFIXTURE_FOLDER="@0@"'.format(meson.current_source_dir() / 'format1'),
    dependencies: test_deps + [suites_dep]))
endif
