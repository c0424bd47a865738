test('core', executable('core_test', 'input_test.cc', 'store_test.cc', 'threads_test.cc',
  dependencies: test_deps))
