# ZooKeeper's C client, as the system has it installed. It ships no pkg-config file.
# This is the single-threaded build, which an event loop drives.
project('zookeeper-c', 'cpp', meson_version: '>=1.0.0')

zookeeper_dep = declare_dependency(dependencies: meson.get_compiler('cpp').find_library(
  'zookeeper_st', has_headers: 'zookeeper/zookeeper.h'))
