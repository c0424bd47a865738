# They use only what is installed, as a user's program would.
executable('quickstart', 'quickstart.cc', dependencies: metastore_dep)
# The shared library would make `./dev demo` compile more.
executable('demo_worker', 'demo_worker.cc', dependencies: command_dep)

# Debian's Asio does not know that clang has coroutines.
asio_dep = declare_dependency(compile_args: '-DASIO_HAS_CO_AWAIT=1')
executable('asio', 'asio.cc', dependencies: [metastore_dep, asio_dep],
  build_by_default: get_option('tests'))

subdir('c')
subdir('storage_node')
subdir('tutorial')
