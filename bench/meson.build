executable('service', 'service.cc', dependencies: metastore_dep,
  build_by_default: get_option('tests'))
