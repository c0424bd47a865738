zookeeper_c = subproject('zookeeper-c', required: get_option('zookeeper'))
have_zookeeper = zookeeper_c.found()

if have_zookeeper
  parts += static_library('zookeeper',
    'access_lists.cc', 'acl_check.cc', 'record_limits.cc',
    'backend.cc', 'batch.cc', 'client_log.cc', 'connection.cc', 'count.cc', 'ensemble.cc',
    'inheritance.cc', 'listing_audit.cc', 'multi.cc', 'protocol.cc', 'quota.cc', 'reader.cc',
    'request_limit.cc', 'scan.cc', 'server_list.cc', 'session.cc', 'side_connection.cc',
    'steps.cc', 'syntax.cc', 'transaction_batch.cc', 'transaction_plan.cc', 'version.cc',
    'wire.cc', 'writer.cc',
    include_directories: includes,
    dependencies: common_deps + zookeeper_c.get_variable('zookeeper_dep'))
  backend_flags += '-DMETASTORE_WITH_ZOOKEEPER'
else
  parts += static_library('zookeeper', 'ensemble_absent.cc',
    include_directories: includes, dependencies: common_deps)
endif
