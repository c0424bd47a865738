# What the backends that speak gRPC share. Each tests `have_grpc`, and lists its own
# messages, `wire.get_variable('NAME_dep')`, among its dependencies.
have_grpc = false
if get_option('oxia').allowed() or get_option('etcd').allowed()
  grpc_required = get_option('oxia').enabled() or get_option('etcd').enabled()
  grpc_dep = dependency('grpc++', include_type: 'system', required: grpc_required)
  if grpc_dep.found()
    wire = subproject('wire', required: grpc_required)
    have_grpc = wire.found()
  endif
endif

if have_grpc
  crypto_dep = dependency('libcrypto', include_type: 'system')
  parts += static_library('rpc',
    'client.cc', 'exchange.cc', 'library_log.cc', 'library_use.cc', 'security.cc',
    include_directories: includes, dependencies: common_deps + grpc_dep + crypto_dep)
endif
