# Source it from the root of the checkout, after tools/common.sh.
# shellcheck shell=bash

# Leaves the class path of a current ZooKeeper in $current_zookeeper. The tests run on it, in place
# of Debian's, if it is given to them as $ZOOKEEPER_CLASSPATH.
need_current_zookeeper() {
  need_packages maven
  mvn -B -q -f tests/harness/current_zookeeper/pom.xml dependency:build-classpath \
    -Dmdep.outputFile="$PWD/build/zookeeper.classpath" >&2
  # shellcheck disable=SC2034
  current_zookeeper=$(<build/zookeeper.classpath)
}
