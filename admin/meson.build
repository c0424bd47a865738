parts += static_library('admin',
  'doctor.cc',
  'evict.cc',
  'holders.cc',
  'tree.cc',
  include_directories: includes, dependencies: common_deps)
