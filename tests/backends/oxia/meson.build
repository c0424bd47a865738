if have_oxia
  test('oxia', executable('oxia_test', 'fence_test.cc', 'other_client.cc',
    'oxia_test.cc', 'placement_test.cc',
    'protocol_test.cc', 'replaced_test.cc', 'scripted_server.cc',
    dependencies: test_deps + [suites_dep, launcher_dep, failover_dep, grpc_dep, oxia_wire_dep]),
    timeout: 900)
endif
