test('locks', executable('locks_test',
  'election_test.cc', 'queued_lock_test.cc', 'resource_lock_test.cc', dependencies: test_deps),
  timeout: 600)

test('guarded_writes', executable('guarded_writes_test', 'guarded_writes_test.cc',
  dependencies: test_deps), timeout: 600)

test('lock_lifecycle', executable('lifecycle_test', 'sweep_test.cc', 'waiting_test.cc',
  dependencies: test_deps))

if have_zookeeper
  test('locks_zookeeper', executable('zookeeper_test', 'zookeeper_test.cc',
    dependencies: test_deps + [failover_dep]), timeout: 600)
endif

test('changing_servers', executable('changing_servers_test',
  'limits_test.cc', 'rewind_test.cc', 'terms_test.cc',
  dependencies: test_deps), timeout: 600)
