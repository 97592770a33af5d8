#!/usr/bin/env bash
# Installs nightload outside the checkout and runs its demo.
#   packaging/check-install.sh crates   packages the crates, and installs from them with cargo and as a wheel
#   packaging/check-install.sh git      installs the last commit from this repository's file:// URL
# Builds are unoptimized, and share the checkout's target directory. The wheel needs packaging/requirements.txt.
set -euo pipefail
cd "$(dirname "$0")/.."
repository=$PWD
CARGO_TARGET_DIR=$(realpath -m "${CARGO_TARGET_DIR:-target}")
export CARGO_TARGET_DIR CARGO_INCREMENTAL=0 CARGO_PROFILE_DEV_DEBUG=false

work_directory=$(mktemp -d)
trap 'rm -rf "$work_directory"' EXIT

install_and_run_demo() {
    cargo install --debug --locked --root "$work_directory/root" "$@"
    "$work_directory/root/bin/nightload" demo
}

# Unpacks the four crates, and enters the binary's directory.
unpack_crates() {
    # Cargo's own verification would compile the dependencies once for each crate. The installation builds all four.
    cargo package --locked --allow-dirty --no-verify --workspace \
        --exclude fake-sqlserver --exclude test-support --exclude test-support-macros
    local package_id version library
    package_id=$(cargo pkgid nightload)
    version=${package_id##*[#@]}
    tar -xf "$CARGO_TARGET_DIR/package/nightload-$version.crate" -C "$work_directory"
    cd "$work_directory/nightload-$version"
    # The libraries may not be published yet, so their packages replace the registry's.
    printf '\n[patch.crates-io]\n' >>Cargo.toml
    for library in nightload-core nightload-engine nightload-connectors; do
        tar -xf "$CARGO_TARGET_DIR/package/$library-$version.crate" -C "$work_directory"
        echo "$library = { path = '../$library-$version' }" >>Cargo.toml
    done
    # Records the patches in the lock file, and leaves every other version as it is.
    cargo update --workspace
}

case ${1:-} in
crates)
    unpack_crates
    install_and_run_demo --path .
    maturin build --compatibility linux --compression-method stored --out "$work_directory/wheels"
    cd "$work_directory"
    python3 -m venv --without-pip environment
    pip --quiet --python environment install --no-index --find-links wheels nightload
    environment/bin/nightload demo
    ;;
git)
    cd "$work_directory"
    install_and_run_demo --git "file://$repository" nightload
    ;;
*)
    echo "usage: $0 crates|git" >&2
    exit 2
    ;;
esac
