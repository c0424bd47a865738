parts += static_library('simulator',
  'cluster.cc', 'connection.cc', 'scheduler.cc', 'simulated_backend.cc', 'world.cc',
  include_directories: includes, dependencies: common_deps)
