parts += static_library('acls', 'list_copier.cc', 'rights.cc',
  include_directories: includes, dependencies: common_deps)
