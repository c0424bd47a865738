parts += static_library('recipes',
  'cache.cc', 'cache_table.cc', 'common.cc', 'config.cc', 'counter.cc', 'document.cc',
  'membership.cc', 'registry.cc', 'rewriter.cc', 'table_view.cc', 'view.cc',
  include_directories: includes, dependencies: common_deps)
