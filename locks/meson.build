parts += static_library('locks',
  'claim.cc', 'election.cc', 'hold.cc', 'keeper.cc', 'queue.cc', 'queued_lock.cc',
  'resource_lock.cc',
  include_directories: includes, dependencies: common_deps)
