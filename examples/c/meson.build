add_languages('c', native: false)
executable('quickstart', 'quickstart.c', c_args: '-pedantic', dependencies: metastore_c_dep,
  override_options: ['c_std=c99', 'unity=off'])
executable('cxx17', 'cxx17.cc', cpp_args: '-pedantic',
  dependencies: [metastore_c_dep, dependency('threads')], override_options: ['cpp_std=c++17'])
