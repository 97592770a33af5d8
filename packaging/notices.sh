#!/usr/bin/env bash
# Prints the licences of the libraries in the binary. Arguments, such as --features, go to cargo.
set -euo pipefail
shopt -s nullglob nocaseglob
cd "$(dirname "$0")/.."

cargo tree --locked --edges normal,no-proc-macro --prefix none --format '{p} {l}' "$@" |
    sed -E '/^nightload(-[a-z]+)? /d; s/ \(\*\)$//' | sort -u | while read -r name version licence; do
    printf '\n==== %s %s: %s\n\n' "$name" "$version" "$licence"
    for file in "${CARGO_HOME:-$HOME/.cargo}"/registry/src/*/"$name-${version#v}"/{,source/}{licen[cs]e,copy,notice}*; do
        [[ -d $file ]] || cat "$file"
    done
done
