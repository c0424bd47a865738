# Shared by ./dev and .ci/run, which source it from the root of the checkout.
# shellcheck shell=bash disable=SC2034

demo_packages=(
  g++ meson ninja-build pkgconf ccache mold python3
  libabsl-dev libfmt-dev libspdlog-dev nlohmann-json3-dev libxxhash-dev libedit-dev
  libgrpc++-dev libssl-dev libprotobuf-dev protobuf-compiler protobuf-compiler-grpc
  libzookeeper-st-dev libsasl2-dev libkrb5-dev prometheus-cpp-dev
)
build_packages=("${demo_packages[@]}" librocksdb-dev libgtest-dev libgmock-dev)
server_packages=(zookeeper libslf4j-java)
test_packages=(
  etcd-server etcd-client openssl python3-kazoo python3-psutil libcurator-recipes-java
  default-jdk-headless libnetty-java libasio-dev libboost-dev
  python3-pip python3-setuptools python3-wheel
  libsasl2-modules libsasl2-modules-gssapi-mit krb5-kdc krb5-admin-server krb5-user
)
lint_packages=(git clang-format-19 clang-tidy-19 shellcheck python3-venv libasio-dev)

venv=${XDG_CACHE_HOME:-$HOME/.cache}/metastore/venv
# Debian's own interpreter sees Debian's python3-* packages.
python=${PYTHON:-/usr/bin/python3}

# Where `./dev package` compiles.
package_objects=build/packages/source/build/debian

# Lets checkouts in different folders share compiled objects.
export CCACHE_NOHASHDIR=1 CCACHE_BASEDIR=$PWD

as_root() {
  if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

apt_install() {
  as_root env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends --no-remove -o DPkg::Lock::Timeout=300 "$@" >&2
}

need_packages() {
  if ! command -v apt-get >/dev/null; then
    echo "dev: this is not Debian, so install the equivalents of these yourself: $*" >&2
    return
  fi
  local package missing=()
  for package in "$@"; do
    dpkg-query -W -f '${db:Status-Status}\n' "$package" 2>/dev/null | grep -qx installed ||
      missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0
  echo "dev: installing Debian packages$( ((EUID == 0)) || echo ' with sudo'): ${missing[*]}" >&2
  as_root apt-get update -qq
  apt_install "${missing[@]}"
  if [[ " ${missing[*]} " == *" etcd-server "* && -d /run/systemd/system ]]; then
    echo "dev: Debian has started an etcd service, which the tests do not use;" \
      "'systemctl disable --now etcd' stops it" >&2
  fi
}

# Installs NAME==VERSION from PyPI into a virtual environment that all checkouts share.
need_python_packages() {
  mkdir -p "$(dirname "$venv")"
  (
    flock 9
    [[ -x $venv/bin/pip ]] || /usr/bin/python3 -m venv --system-site-packages "$venv"
    for package in "$@"; do
      if ! compgen -G "$venv/lib/*/site-packages/${package/==/-}.dist-info" >/dev/null; then
        echo "dev: installing $package into $venv" >&2
        "$venv/bin/pip" install -q "$package"
      fi
    done
  ) 9>"$venv.lock"
}

need_go() {
  command -v go >/dev/null || need_packages golang-go
}

build_chaos_checker() {
  need_go
  (cd tests/chaos/check && go build -buildvcs=false -o ../../../build/chaos-check .)
}

# Makes build/etcd, a current release, from its Go module. The tests run on it, in place of
# Debian's, if it is given to them as $ETCD_BIN.
build_current_etcd() {
  need_go
  flock build/etcd.lock nice -n 19 go build -C tests/harness/current_etcd -buildvcs=false \
    -o "$PWD/build/etcd" go.etcd.io/etcd/server/v3
}

# Leaves the class path of Pulsar's metadata layer in $PULSAR_CLASSPATH.
need_pulsar() {
  need_packages maven
  mvn -B -q -f tests/migration/pulsar/pom.xml dependency:build-classpath \
    -Dmdep.outputFile="$PWD/build/pulsar.classpath" >&2
  PULSAR_CLASSPATH=$(<build/pulsar.classpath)
  export PULSAR_CLASSPATH
}

# configure FOLDER OPTION...
configure() {
  [[ -f $1/build.ninja ]] && return
  local output
  echo "dev: configuring $1" >&2
  if ! output=$(CXX_LD=mold meson setup "$@" 2>&1); then
    echo "$output" >&2
    return 1
  fi
}

# Each target is compiled as one unit, which makes a whole build several times faster.
unity=(-Dunity=on -Dunity_size=100)

debug=(--buildtype=plain -Dcpp_args=-g1 -Dwerror=true "${unity[@]}")

configure_debug() {
  configure build/debug "${debug[@]}" -Dtests=true
}

# It leaves out what the demo does not use. The rest has the flags of the debug build, so that
# either finds the other's objects in ccache.
configure_demo() {
  configure build/demo "${debug[@]}" -Detcd=disabled -Drocksdb=disabled
}

# configure_release [FOLDER OPTION...]
configure_release() {
  configure "${@:-build/release}" --buildtype=release --prefix=/usr "${unity[@]}"
}

# compile FOLDER [TARGET...]
compile() {
  ninja -C "$1" -j "$(nproc)" "${@:2}" >&2
}
