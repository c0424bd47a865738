# Messages that are wire-compatible with the systems that we speak to. There are no services: the
# backends call methods by name. The packages are our own, so that a program may also link those
# systems' generated code.
project('wire', 'cpp', meson_version: '>=1.0.0', default_options: ['cpp_std=c++20'])

protoc = find_program('protoc')
protobuf = dependency('protobuf-lite', include_type: 'system')

# NAME.proto gives the variable NAME_dep and the header <NAME.pb.h>.
foreach name : ['etcd', 'oxia']
  generated = custom_target(name + '_pb',
    input: name + '.proto',
    output: [name + '.pb.h', name + '.pb.cc'],
    command: [protoc, '--proto_path=@CURRENT_SOURCE_DIR@', '--cpp_out=@OUTDIR@', '@INPUT@'])
  messages = static_library(name + '_wire', generated,
    dependencies: protobuf, build_by_default: false,
    override_options: ['warning_level=0', 'werror=false'])
  set_variable(name + '_dep', declare_dependency(
    sources: generated[0],
    link_with: messages,
    include_directories: include_directories('.', is_system: true),
    dependencies: protobuf))
endforeach
