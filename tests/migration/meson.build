test('migration',
  executable('migration_test',
    'access_lists_test.cc', 'capabilities_test.cc',
    'accounting_test.cc', 'dump_test.cc', 'failure_test.cc', 'idle_clients_test.cc',
    'early_copies_test.cc', 'late_writes_test.cc',
    'move_test.cc', 'races_test.cc', 'transactions_test.cc',
    dependencies: test_deps),
  workdir: meson.project_source_root())

# It kills a coordinator at every step, which takes minutes under ThreadSanitizer.
test('way_back',
  executable('way_back_test', 'way_back_test.cc', 'history_test.cc', 'outsiders_test.cc',
    dependencies: test_deps),
  timeout: 1200)

test('next_action', executable('next_action_test', 'next_action_test.cc', dependencies: test_deps))

test('pulsar',
  executable('pulsar_test', 'pulsar/cluster_test.cc', 'pulsar/layout_test.cc',
    dependencies: test_deps),
  workdir: meson.project_source_root())
