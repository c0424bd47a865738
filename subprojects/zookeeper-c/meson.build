# ZooKeeper's C client, as the system has it installed. It ships no pkg-config file.
# This is the single-threaded build, which an event loop drives.
#
# The multi-threaded build has the same names for other code. So that a program can use that one
# too, however it links us, we take a copy of the static library in which every name has a prefix.
project('zookeeper-c', 'cpp', meson_version: '>=1.0.0')

compiler = meson.get_compiler('cpp')
compiler.has_header('zookeeper/zookeeper.h', required: true)
archive = run_command(compiler.cmd_array(), get_option('cpp_link_args'),
  '-print-file-name=libzookeeper_st.a', check: true).stdout().strip()
assert(import('fs').is_absolute(archive),
  'libzookeeper_st.a is missing; Debian has it in libzookeeper-st-dev')

private = custom_target('private',
  input: archive,
  output: ['libzookeeper_private.a', 'zookeeper_private.h'],
  command: [find_program('rename.sh'), find_program('nm'), find_program('objcopy'),
    '@INPUT@', '@OUTPUT@'])

zookeeper_dep = declare_dependency(
  sources: private[1],
  link_with: private[0],
  include_directories: include_directories('.'),
  compile_args: ['-include', 'zookeeper_private.h'])
