#!/usr/bin/env bash
# Uses the project as an outsider would: unpacks its .deb, runs a migration with that command, and
# builds the quickstart by pkg-config, by CMake, and as a Meson subproject of the last commit.
#   packaging/check.sh BUILD_FOLDER
set -euo pipefail
checkout=$(dirname "$(dirname "$(readlink -f "$0")")")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

dpkg-deb --extract "$("$checkout/packaging/make_deb.sh" "$1" "$work")" "$work/root"
cd "$work"
prefix=$(dirname "$(find "$work/root" -type d -name bin)")
libdir=$(dirname "$(find "$prefix" -name libmetastore.so)")
cp "$checkout/examples/quickstart.cc" .

quietly() {
  "$@" >log 2>&1 || { cat log && false; }
}

runs() {
  local output
  output=$("${@:2}")
  [[ $output == $'hello\nlocked'* ]]
  echo "ok: the quickstart, by $1"
}

metastore=$prefix/bin/metastore
"$metastore" --store rocksdb:old put /greeting hello
quietly "$metastore" --store rocksdb:old migrate start --to "rocksdb:$work/new" --offline
[[ $("$metastore" --store rocksdb:new get /greeting) == hello ]]
echo "ok: a migration, by the packaged command"

flags=$(PKG_CONFIG_PATH=$libdir/pkgconfig pkg-config --define-variable=prefix="$prefix" \
  --cflags --libs metastore)
# shellcheck disable=SC2086
g++ -std=c++20 quickstart.cc $flags -o quickstart
runs pkg-config env LD_LIBRARY_PATH="$libdir" ./quickstart

cat >CMakeLists.txt <<'END'
cmake_minimum_required(VERSION 3.16)
project(app CXX)
find_package(metastore 0.1 REQUIRED)
add_executable(quickstart quickstart.cc)
target_link_libraries(quickstart metastore::metastore)
END
quietly cmake -B by-cmake -G Ninja -DCMAKE_PREFIX_PATH="$prefix"
quietly ninja -C by-cmake
runs CMake by-cmake/quickstart

mkdir subprojects
cat >subprojects/metastore.wrap <<END
[wrap-git]
url = file://$checkout
revision = HEAD

[provide]
dependency_names = metastore
END
cat >meson.build <<'END'
project('app', 'cpp', default_options: 'cpp_std=c++20')
executable('quickstart', 'quickstart.cc', dependencies: dependency('metastore'))
END
# Every backend must configure from here. Compiling them once more would cost minutes, so this is
# the build that has them all turned off.
quietly meson setup by-meson --buildtype=plain -Dunity=on -Dunity_size=100 \
  --force-fallback-for=metastore \
  -Dmetastore:{zookeeper,sasl,oxia,etcd,rocksdb}=enabled
quietly meson configure by-meson -Dmetastore:{zookeeper,oxia,etcd,rocksdb}=disabled
quietly ninja -C by-meson -j "$(nproc)" quickstart
runs "a Meson subproject" by-meson/quickstart
