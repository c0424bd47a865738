parts += static_library('migration',
  'control.cc',
  'dual_store.cc',
  'participant.cc',
  'versions.cc',
  include_directories: includes, dependencies: common_deps)
