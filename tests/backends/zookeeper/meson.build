if not have_zookeeper
  subdir_done()
endif

test('zookeeper_logic', executable('logic_test', 'logic_test.cc', dependencies: test_deps))
test('zookeeper', executable('zookeeper_test', 'standalone_test.cc', 'ensemble_test.cc',
  'census_test.cc', 'limits_test.cc', 'terms_test.cc', 'transactions_test.cc',
  dependencies: test_deps + [suites_dep, failover_dep]), timeout: 900)
