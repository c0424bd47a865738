parts += static_library('backup',
  'dump.cc', 'dump_format.cc', 'restore.cc',
  include_directories: includes, dependencies: common_deps)
