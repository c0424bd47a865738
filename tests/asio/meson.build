test('asio', executable('asio_test', 'asio_test.cc', dependencies: test_deps + asio_dep))

# The same code of ours, so the sanitizers need not see it twice. Debian's Boost has coroutines only
# for g++.
if get_option('b_sanitize') == 'none' and meson.get_compiler('cpp').get_id() == 'gcc'
  test('boost_asio', executable('boost_asio_test', 'asio_test.cc',
    cpp_args: '-DMETASTORE_BOOST_ASIO', dependencies: test_deps))
endif
