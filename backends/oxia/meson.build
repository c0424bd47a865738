have_oxia = have_grpc and get_option('oxia').allowed()
if have_oxia
  oxia_wire_dep = wire.get_variable('oxia_dep')
  backend_flags += '-DMETASTORE_WITH_OXIA'
  parts += static_library('oxia',
    'backend.cc',
    'containment.cc',
    'fences.cc',
    'notifications.cc',
    'index_key.cc',
    'keyspace.cc',
    'locator.cc',
    'mend.cc',
    'plain_check.cc',
    'protocol.cc',
    'router.cc',
    'scanner.cc',
    'session.cc',
    'shut_out.cc',
    'tree.cc',
    'write_request.cc',
    'writer.cc',
    include_directories: includes, dependencies: common_deps + oxia_wire_dep)
endif
