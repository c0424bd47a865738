# For test programs that start real servers.
launcher_dep = declare_dependency(link_with: static_library('launcher', 'launched_server.cc',
  include_directories: includes, dependencies: common_deps))
