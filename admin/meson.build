parts += static_library('admin',
  'evict.cc',
  'holders.cc',
  'tree.cc',
  include_directories: includes, dependencies: common_deps)
