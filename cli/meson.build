libedit_dep = dependency('libedit', include_type: 'system')

prometheus_dep = dependency('prometheus-cpp-pull',
  include_type: 'system', required: get_option('prometheus'))

cli_flags = have_server ? ['-DMETASTORE_WITH_SERVER'] : []
metrics_flags = have_server and prometheus_dep.found() ? ['-DMETASTORE_WITH_PROMETHEUS'] : []

# All but main, so that tests can call the parsers.
cli_dep = declare_dependency(dependencies: [command_dep, libedit_dep],
  link_with: static_library('cli',
    'backup.cc',
    'arguments.cc', 'bench.cc', 'commands.cc', 'context.cc', 'coordination.cc', 'help.cc', 'info.cc',
    'lock.cc', 'metrics.cc', 'migrate.cc', 'process.cc', 'progress.cc', 'records.cc', 'script.cc',
    'servers.cc', 'shell.cc', 'transactions.cc',
    'copy.cc', 'diff.cc', 'doctor.cc', 'edit.cc', 'holders.cc', 'listing.cc', 'remove.cc',
    'reports.cc', 'seal.cc', 'watch.cc',
    cpp_args: cli_flags + metrics_flags, include_directories: includes,
    dependencies: common_deps + [libedit_dep, prometheus_dep]))

metastore_command = executable('metastore', 'main.cc',
  cpp_args: '-DMETASTORE_VERSION="@0@"'.format(meson.project_version()),
  dependencies: cli_dep, install: true)

if meson.can_run_host_binaries()
  custom_target('manual', output: 'metastore.1', command: [metastore_command, 'manual'],
    capture: true, install: true, install_dir: get_option('mandir') / 'man1')
  custom_target('completion', output: 'metastore.bash', command: [metastore_command, 'completion'],
    capture: true, install: true,
    install_dir: get_option('datadir') / 'bash-completion/completions')
endif
