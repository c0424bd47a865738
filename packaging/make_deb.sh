#!/usr/bin/env bash
# Packs what `meson install` gives into one .deb, and prints its path.
#   packaging/make_deb.sh BUILD_FOLDER OUTPUT_FOLDER
set -euo pipefail
umask 022
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
root=$work/debian/metastore

meson install -C "$1" --no-rebuild --quiet --strip --destdir "$root" >&2
find "$root" -name metastore.1 -exec gzip -9n {} +
mkdir "$root/DEBIAN"
version=$(meson introspect --projectinfo "$1" |
  python3 -c 'import json, sys; print(json.load(sys.stdin)["version"])')
architecture=$(dpkg --print-architecture)

# dpkg-shlibdeps insists on a source tree, however empty.
touch "$work/debian/control"
mapfile -t binaries < <(find "$root" -type f \( -path '*/bin/*' -o -name '*.so.*' \))
depends=$(cd "$work" && dpkg-shlibdeps -O --warnings=0 "${binaries[@]}")

echo "activate-noawait ldconfig" >"$root/DEBIAN/triggers"
cat >"$root/DEBIAN/control" <<END
Package: metastore
Version: $version
Architecture: $architecture
Maintainer: ${DEBFULLNAME:-metastore} <${DEBEMAIL:-$(id -un)@localhost}>
Installed-Size: $(du -sk "$root" | cut -f 1)
Depends: ${depends#shlibs:Depends=}
Recommends: libabsl-dev, libsasl2-modules, libsasl2-modules-gssapi-mit
Section: database
Priority: optional
Description: records, locks and live migration on ZooKeeper, Oxia and etcd
 The metastore command, and the C++ library with its headers.
END
deb=$2/metastore_${version}_$architecture.deb
dpkg-deb --root-owner-group -Zgzip --build "$root" "$deb" >&2
echo "$deb"
