rocksdb_dep = dependency('rocksdb', include_type: 'system', required: get_option('rocksdb'))
have_rocksdb = rocksdb_dep.found()

if have_rocksdb
  parts += static_library('rocksdb_backend',
    'database.cc', 'folder.cc', 'format.cc', 'reserve.cc', 'rocksdb_backend.cc',
    include_directories: includes,
    dependencies: common_deps + rocksdb_dep)
  backend_flags += '-DMETASTORE_WITH_ROCKSDB'
endif
