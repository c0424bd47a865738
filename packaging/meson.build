install_subdir('../include/metastore', install_dir: get_option('includedir'))

# The library is named by hand: Meson would make users install every backend's headers.
link_flags = ['-L${libdir}', '-lmetastore', '-pthread']
import('pkgconfig').generate(
  name: 'metastore',
  description: 'Records, locks and live migration on ZooKeeper, Oxia and etcd (C++20)',
  libraries: link_flags,
  requires: ['absl_status', 'absl_statusor', 'absl_any_invocable', 'spdlog'])
import('pkgconfig').generate(
  name: 'metastore-c',
  description: 'Records, locks and elections on ZooKeeper, Oxia and etcd (C99)',
  libraries: link_flags)

# Meson's cmake module would need CMake installed. Relative paths keep the package movable.
cmake_dir = get_option('libdir') / 'cmake/metastore'
to_prefix = ''
foreach _ : cmake_dir.split('/')
  to_prefix += '../'
endforeach
foreach name : ['metastoreConfig.cmake', 'metastoreConfigVersion.cmake']
  configure_file(input: name + '.in', output: name, install_dir: cmake_dir, configuration: {
    'VERSION': meson.project_version(),
    'INCLUDE_DIR': to_prefix / get_option('includedir'),
    'LIBRARY': import('fs').name(metastore_lib.full_path()),
  })
endforeach
