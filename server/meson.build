have_server = have_grpc and get_option('oxia').allowed()

if have_server
  parts += static_library('server',
    'indexes.cc', 'node.cc', 'server.cc', 'service.cc', 'shard.cc', 'transport.cc',
    cpp_args: have_rocksdb ? ['-DMETASTORE_WITH_ROCKSDB'] : [],
    include_directories: includes,
    dependencies: common_deps + grpc_dep + wire.get_variable('oxia_dep'))
endif
