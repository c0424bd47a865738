test('cli', executable('cli_test', 'cli_test.cc',
  cpp_args: cli_flags, dependencies: test_deps + cli_dep))
