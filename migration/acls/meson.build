parts += static_library('acls', 'rights.cc',
  include_directories: includes, dependencies: common_deps)
