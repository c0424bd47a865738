zookeeper_c = subproject('zookeeper-c', required: get_option('zookeeper'))
openssl_dep = dependency('openssl', include_type: 'system', required: get_option('zookeeper'))
have_zookeeper = zookeeper_c.found() and openssl_dep.found()

have_sasl = have_zookeeper
if have_zookeeper
  sasl_deps = []
  foreach name : ['libsasl2', 'krb5', 'krb5-gssapi']
    sasl_deps += dependency(name, include_type: 'system', required: get_option('sasl'))
    have_sasl = have_sasl and sasl_deps[-1].found()
  endforeach

  parts += static_library('zookeeper',
    'access_lists.cc', 'acl_check.cc', 'record_limits.cc',
    'backend.cc', 'batch.cc', 'client_log.cc', 'connection.cc', 'count.cc', 'ensemble.cc',
    'inheritance.cc', 'listing_audit.cc', 'multi.cc', 'protocol.cc', 'quota.cc', 'reader.cc',
    'request_limit.cc', 'scan.cc', 'server_list.cc', 'session.cc', 'side_connection.cc',
    'steps.cc', 'syntax.cc', 'transaction_batch.cc', 'transaction_plan.cc', 'version.cc',
    'sibling_listings.cc', 'wire.cc', 'writer.cc',
    'endpoint.cc', 'login.cc', 'stream.cc', 'tls.cc', 'tunnel.cc', 'worker.cc',
    have_sasl ? ['kerberos.cc', 'sasl.cc'] : 'sasl_absent.cc',
    'diagnosis.cc', 'replicas.cc',
    include_directories: includes,
    dependencies: [common_deps, zookeeper_c.get_variable('zookeeper_dep'), openssl_dep, sasl_deps])
  backend_flags += '-DMETASTORE_WITH_ZOOKEEPER'
else
  parts += static_library('zookeeper', 'ensemble_absent.cc',
    include_directories: includes, dependencies: common_deps)
endif
