test('recipes', executable('recipes_test',
  'barrier_test.cc', 'cache_test.cc', 'config_test.cc', 'counter_test.cc', 'journal_test.cc',
  'membership_test.cc', 'registry_test.cc', 'work_queue_test.cc',
  dependencies: test_deps))

protobuf_for_tests = dependency('protobuf', include_type: 'system', required: false, disabler: true)
test('serializers', executable('serializer_test', 'serializer_test.cc',
  dependencies: test_deps + [protobuf_for_tests]))
