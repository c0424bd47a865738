if have_server
  test('protocol', executable('protocol_test', 'protocol_test.cc',
    dependencies: test_deps + [launcher_dep, wire.get_variable('oxia_dep')]))
endif

# A server that is killed and restarted needs its folder.
if have_server and have_rocksdb
  test('serve', executable('serve_test', 'serve_test.cc',
    dependencies: test_deps + [suites_dep, launcher_dep]), timeout: 600)
endif
