if have_etcd
  test('etcd', executable('etcd_test', 'etcd_test.cc', 'census_test.cc',
    'changing_server_test.cc', 'credentials_test.cc', 'subjects.cc',
    dependencies: test_deps + [suites_dep, launcher_dep, wire.get_variable('etcd_dep')]),
    timeout: 600)
  test('etcd_cluster', executable('etcd_cluster_test', 'cluster_test.cc',
    dependencies: test_deps + [failover_dep]), timeout: 600)
endif
