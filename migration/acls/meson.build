parts += static_library('acls', 'admission.cc', 'comparison.cc', 'list_copier.cc', 'rights.cc',
  include_directories: includes, dependencies: common_deps)
