#!/usr/bin/env bash
# Copies a static library of C with a prefix on every name that it defines, and writes a header that
# makes the compiler use the new names.
#   rename.sh NM OBJCOPY LIBRARY NEW_LIBRARY HEADER
set -euo pipefail
names=$4.names
"$1" --extern-only --defined-only --portability "$3" |
  awk 'NF > 1 && !/:$/ { print $1, "private_zk_" $1 }' | sort -u >"$names"
"$2" --redefine-syms="$names" "$3" "$4"
sed 's/^/#pragma redefine_extname /' "$names" >"$5"
