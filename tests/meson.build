gtest_deps = [
  dependency('gtest', include_type: 'system'),
  dependency('gmock', include_type: 'system'),
]
test_deps = [internal_dep, dependency('gtest_main', include_type: 'system')] + gtest_deps

subdir('support')
subdir('core')
subdir('embedded')
subdir('locks')
subdir('recipes')
subdir('migration')
subdir('sim')
subdir('zookeeper')
subdir('oxia')
subdir('server')
subdir('etcd')
subdir('cli')
subdir('fuzz')
subdir('process')
subdir('chaos')
