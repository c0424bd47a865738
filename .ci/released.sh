# Builds the command of release 0.1.0, whose clients run beside today's in
# tests/migration/released_test.py. Source it from the root of the checkout, after tools/common.sh.
# shellcheck shell=bash disable=SC2154

released_commit=27ebbeb

# build_released_command FOLDER makes FOLDER/build/cli/metastore. It builds nothing else, and does
# not optimise. Without that commit it builds nothing, and the tests are skipped by name.
build_released_command() {
  if ! git cat-file -e "$released_commit^{commit}" 2>/dev/null; then
    echo "dev: this checkout lacks the commit $released_commit of release 0.1.0" >&2
    return
  fi
  need_packages "${build_packages[@]}"
  if [[ ! -f $1/build/build.ninja ]]; then
    mkdir -p "$1/source"
    git archive "$released_commit" | tar -x -C "$1/source"
  fi
  configure "$1/build" "$1/source" --buildtype=plain "${unity[@]}" \
    -Drocksdb=disabled -Dprometheus=disabled
  compile "$1/build" cli/metastore
}
