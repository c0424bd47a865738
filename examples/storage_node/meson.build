storage_node = static_library('storage_node', 'storage_node.cc', dependencies: metastore_dep)
executable('storage_node', 'main.cc', link_with: storage_node, dependencies: metastore_dep)

if get_option('tests')
  test('storage_node', executable('failover_test', 'failover_test.cc',
    link_with: storage_node,
    dependencies: [
      metastore_dep,
      dependency('gmock', include_type: 'system'),
      dependency('gtest_main', include_type: 'system'),
    ]))
endif
