parts += static_library('zookeeper', 'ensemble_absent.cc',
  include_directories: includes, dependencies: common_deps)
