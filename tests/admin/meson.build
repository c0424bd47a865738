test('admin', executable('admin_test', 'evict_test.cc', dependencies: test_deps), timeout: 600)
