if not have_zookeeper
  subdir_done()
endif

test('zookeeper_logic', executable('logic_test', 'logic_test.cc', dependencies: test_deps))
test('zookeeper', executable('zookeeper_test', 'standalone_test.cc', 'ensemble_test.cc',
  'census_test.cc', 'limits_test.cc', 'terms_test.cc', 'transactions_test.cc',
  dependencies: test_deps + [suites_dep, failover_dep]), timeout: 900)
test('zookeeper_secured', executable('secured_test', 'tls_test.cc', have_sasl ? 'sasl_test.cc' : [],
  cpp_args: [
    '-DMETASTORE_WITH_SASL=' + have_sasl.to_string(),
    '-DMETASTORE_SANITIZED=' + (get_option('b_sanitize') != 'none').to_string(),
  ],
  dependencies: test_deps + [suites_dep, launcher_dep]), timeout: 900)
