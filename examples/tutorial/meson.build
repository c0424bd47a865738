executable('greeter', 'greeter.cc', dependencies: metastore_dep)
