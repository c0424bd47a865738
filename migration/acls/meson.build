parts += static_library('acls', 'comparison.cc', 'list_copier.cc', 'rights.cc',
  include_directories: includes, dependencies: common_deps)
