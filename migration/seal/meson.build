parts += static_library('seal', 'key_holder.cc', 'records.cc', 'seal.cc', 'sealer.cc', 'unseal.cc',
  include_directories: includes, dependencies: common_deps)
