rocksdb_dep = dependency('rocksdb', include_type: 'system', required: get_option('rocksdb'))
have_rocksdb = rocksdb_dep.found()

if have_rocksdb
  # RocksDB's own flags would lower the language standard.
  parts += static_library('rocksdb_backend', 'folder.cc', 'format.cc', 'rocksdb_backend.cc',
    include_directories: includes,
    dependencies: common_deps + rocksdb_dep.partial_dependency(includes: true, link_args: true, links: true))
  backend_flags += '-DMETASTORE_WITH_ROCKSDB'
endif
