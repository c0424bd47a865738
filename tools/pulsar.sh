# What `./dev demo pulsar` and its test need. It is sourced after tools/common.sh.
# shellcheck shell=bash disable=SC2154

# Leaves the class path of a Pulsar broker, a bookie and their clients in $PULSAR_BROKER_CLASSPATH.
need_pulsar_broker() {
  need_packages maven
  mkdir -p build
  echo "dev: fetching Pulsar's jars with Maven, about 240 MB the first time" >&2
  mvn -B -q -f examples/pulsar/pom.xml dependency:build-classpath \
    -Dmdep.outputFile="$PWD/build/pulsar-broker.classpath" >&2
  PULSAR_BROKER_CLASSPATH=$(<build/pulsar-broker.classpath)
  export PULSAR_BROKER_CLASSPATH
}

demo_pulsar() {
  need_packages "${build_packages[@]}" "${server_packages[@]}"
  # Debian 12 has no Java that is recent enough, so say so before the long steps.
  "$python" -m tests.harness.java >/dev/null
  need_pulsar_broker
  configure_debug
  compile build/debug cli/metastore
  METASTORE_BUILD=build/debug exec "$python" -m examples.pulsar.demo "$@"
}
