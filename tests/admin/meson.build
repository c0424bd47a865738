test('admin', executable('admin_test', 'doctor_test.cc', 'evict_test.cc',
  dependencies: test_deps), timeout: 600)
