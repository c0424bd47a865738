executable('scenarios', 'scenarios.cc', dependencies: metastore_dep)
