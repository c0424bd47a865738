parts += static_library('locks',
  'election.cc',
  'lock_base.cc',
  'queue.cc',
  'queued_lock.cc',
  'reconciler.cc',
  'resource_lock.cc',
  'resource_lock_impl.cc',
  include_directories: includes, dependencies: common_deps)
