parts += static_library('memory', 'local_backend.cc', 'table.cc', 'tree.cc',
  include_directories: includes, dependencies: common_deps)
backend_flags += '-DMETASTORE_WITH_MEMORY'
