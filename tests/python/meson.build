executable('worker', 'worker.cc', dependencies: metastore_dep)
