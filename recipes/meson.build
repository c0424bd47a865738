parts += static_library('recipes',
  'barrier.cc', 'cache.cc', 'cache_table.cc', 'common.cc', 'config.cc', 'counter.cc',
  'document.cc', 'journal.cc', 'journal_records.cc', 'journal_writer.cc', 'membership.cc',
  'registry.cc', 'rewriter.cc', 'table_view.cc', 'view.cc', 'waiting.cc', 'work_queue.cc',
  include_directories: includes, dependencies: common_deps)
