simulation_lib = static_library('simulation',
  'simulation.cc', 'faults.cc', 'data_workloads.cc', 'history_workloads.cc', 'lock_workloads.cc',
  'barrier_workloads.cc', 'ephemeral_workload.cc', 'journal_workload.cc', 'queue_workload.cc',
  'sweep_workload.cc', 'transfer_workload.cc',
  include_directories: includes, dependencies: common_deps)

executable('sim', 'main.cc', link_with: simulation_lib, dependencies: internal_dep)

test('sim', executable('sim_test', 'sim_test.cc',
  cpp_args: get_option('b_sanitize') == 'none' ? [] : ['-DSANITIZED'],
  link_with: simulation_lib, dependencies: test_deps), timeout: 900)
