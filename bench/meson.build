executable('service', 'service.cc', dependencies: metastore_dep,
  build_by_default: get_option('tests'))

executable('scale', 'scale.cc', dependencies: metastore_dep,
  build_by_default: get_option('tests'))

if have_zookeeper
  executable('c_peer', 'c_peer.cc', build_by_default: get_option('tests'),
    dependencies: subproject('zookeeper-c').get_variable('zookeeper_dep'))
endif

if have_oxia
  executable('oxia_fence', 'oxia_fence.cc', build_by_default: get_option('tests'),
    dependencies: [internal_dep, oxia_wire_dep])
endif
