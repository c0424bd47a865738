parsers_dep = declare_dependency(dependencies: cli_dep,
  link_with: static_library('parsers', 'dumps.cc', 'parsers.cc',
    cpp_args: backend_flags, include_directories: includes, dependencies: common_deps))

test('property', executable('property_test', 'property_test.cc',
  dependencies: test_deps + parsers_dep))

# Only `./dev fuzz` builds it, with clang.
executable('fuzzer', 'fuzzer.cc', dependencies: parsers_dep, link_args: '-fsanitize=fuzzer',
  build_by_default: false)
