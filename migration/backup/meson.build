parts += static_library('backup',
  'dump.cc', 'dump_format.cc', 'dump_reader.cc', 'line_sorter.cc', 'list_restorer.cc',
  'obstacles.cc', 'open_target.cc', 'pruner.cc', 'record_writer.cc', 'restore.cc', 'spool.cc',
  include_directories: includes, dependencies: common_deps)
