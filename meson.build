project('metastore', 'cpp',
  version: '0.2.0',
  meson_version: '>=1.0.0',
  default_options: ['cpp_std=c++20', 'warning_level=2', 'buildtype=release'])

if meson.get_compiler('cpp').get_id() == 'gcc'
  # In a coroutine's loop, this pass of g++ 12.2 can pack a vector's pointers before it loads them.
  add_project_arguments('-fno-tree-slp-vectorize', language: 'cpp')
  if get_option('unity') == 'on'
    # There each source counts as a header, whose file-local types draw a warning.
    add_project_arguments('-Wno-subobject-linkage', language: 'cpp')
  endif
endif

if get_option('unity') == 'on'
  # A unit names its sources by absolute paths, which would keep checkouts from sharing a cache.
  add_project_arguments('-fmacro-prefix-map=' + meson.project_build_root() + '/=', language: 'cpp')
endif

# The root is for internal headers, named as "core/path.h".
public_includes = include_directories('include')
includes = [public_includes, include_directories('.')]

# What public headers need.
public_deps = [
  dependency('absl_status', include_type: 'system'),
  dependency('absl_statusor', include_type: 'system'),
  dependency('absl_any_invocable', include_type: 'system'),
  dependency('threads'),
]
# Public headers only name it, but a program needs it to set Options::logger.
spdlog_dep = dependency('spdlog', include_type: 'system')
# What any source may use. A backend's own libraries stay in its folder, so that turning it on or
# off does not change how the rest is compiled.
common_deps = public_deps + [
  dependency('absl_flat_hash_map', include_type: 'system'),
  dependency('absl_flat_hash_set', include_type: 'system'),
  dependency('absl_strings', include_type: 'system'),
  dependency('fmt', include_type: 'system'),
  spdlog_dep,
  dependency('nlohmann_json', include_type: 'system'),
  dependency('libxxhash', include_type: 'system'),
]

# Each folder adds its static library to `parts`. A backend also adds its macro to `backend_flags`.
parts = []
backend_flags = []
subdir('core')
subdir('backends')
subdir('server')
subdir('locks')
subdir('recipes')
subdir('migration')
subdir('admin')
# The command needs no more, so `./dev demo` does not compile the rest.
command_parts = parts
subdir('simulator')
subdir('capi')

entry = static_library('entry', 'metastore.cc',
  cpp_args: backend_flags, include_directories: includes, dependencies: common_deps)

version_script = custom_target('version_script', input: [entry] + parts, output: 'metastore.map',
  command: [find_program('python3'), files('packaging/exports.py'), 'script', find_program('nm'),
    '@INPUT@'],
  depend_files: 'packaging/exports.py', capture: true)

# docs/installing.md says when the soname rises. Threads of the library outlive a dlclose, so it
# must never be unloaded.
metastore_lib = library('metastore',
  link_whole: [entry] + parts, dependencies: common_deps,
  link_args: ['-Wl,--version-script=' + version_script.full_path(), '-Wl,-z,nodelete'],
  link_depends: version_script, soversion: '1', install: true)
metastore_dep = declare_dependency(link_with: metastore_lib, include_directories: public_includes,
  dependencies: public_deps + spdlog_dep)
# For a program that includes only <metastore/c.h>.
metastore_c_dep = declare_dependency(link_with: metastore_lib, include_directories: public_includes)

# For the command and the tests, which use internal headers too.
command_dep = declare_dependency(
  link_with: [entry] + command_parts, include_directories: includes, dependencies: common_deps)
internal_dep = declare_dependency(
  link_with: [entry] + parts, include_directories: includes, dependencies: common_deps)

if get_option('tests')
  subdir('conformance')
endif

# A project that has this one as a subproject finds it by name, and builds only the libraries.
meson.override_dependency('metastore', metastore_dep)
meson.override_dependency('metastore-c', metastore_c_dep)
if meson.is_subproject()
  subdir_done()
endif

subdir('packaging')
subdir('cli')
subdir('examples')
subdir('bench')
if get_option('tests')
  subdir('tests')
endif
