parts += static_library('capi',
  'arguments.cc', 'config.cc', 'election.cc', 'election_waits.cc', 'locks.cc', 'log.cc',
  'outcome.cc', 'queue.cc', 'receiver.cc', 'records.cc', 'store.cc', 'transaction.cc',
  include_directories: includes, dependencies: common_deps)
