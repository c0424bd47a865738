gtest_deps = [
  dependency('gtest', include_type: 'system'),
  dependency('gmock', include_type: 'system'),
]
test_deps = [internal_dep, dependency('gtest_main', include_type: 'system')] + gtest_deps

subdir('harness')
subdir('core')
subdir('backends/embedded')
subdir('locks')
subdir('recipes')
subdir('migration')
subdir('admin')
subdir('sim')
subdir('backends/zookeeper')
subdir('backends/oxia')
subdir('serve')
subdir('backends/etcd')
subdir('cli')
subdir('fuzz')
subdir('asio')
subdir('compatibility')
subdir('process')
subdir('capi')
subdir('python')
subdir('chaos')
