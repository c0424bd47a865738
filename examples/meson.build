# They use only what is installed, as a user's program would.
executable('quickstart', 'quickstart.cc', dependencies: metastore_dep)
executable('demo_worker', 'demo_worker.cc', dependencies: metastore_dep)
subdir('c')
subdir('storage_node')
subdir('tutorial')
