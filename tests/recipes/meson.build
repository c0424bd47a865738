test('recipes', executable('recipes_test',
  'cache_test.cc', 'config_test.cc', 'counter_test.cc', 'membership_test.cc', 'registry_test.cc',
  dependencies: test_deps))

protobuf_for_tests = dependency('protobuf', include_type: 'system', required: false, disabler: true)
test('serializers', executable('serializer_test', 'serializer_test.cc',
  dependencies: test_deps + [protobuf_for_tests]))
