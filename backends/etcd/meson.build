have_etcd = have_grpc and get_option('etcd').allowed()
if have_etcd
  parts += static_library('etcd',
    'conditions.cc', 'connection.cc', 'errors.cc', 'etcd_backend.cc', 'history.cc', 'layout.cc',
    'leases.cc', 'other_counters.cc', 'reads.cc', 'record_limits.cc', 'room.cc', 'scan.cc',
    'transaction_plan.cc', 'transactions.cc', 'watches.cc', 'writes.cc',
    'diagnosis.cc',
    include_directories: includes, dependencies: common_deps + wire.get_variable('etcd_dep'))
  backend_flags += '-DMETASTORE_WITH_ETCD'
endif
