test('core', executable('core_test',
  'combinators_test.cc', 'input_test.cc', 'listing_test.cc', 'store_test.cc', 'threads_test.cc',
  dependencies: test_deps))

test('check', executable('check_test', 'check_test.cc', dependencies: test_deps))

if prometheus_dep.found()
  test('prometheus', executable('prometheus_test', 'prometheus_test.cc',
    dependencies: test_deps + [prometheus_dep]))
endif
