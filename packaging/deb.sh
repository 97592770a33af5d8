#!/usr/bin/env bash
# Makes a Debian package of a binary that was built on this machine, with the man page and completions.
#   cargo build --release --locked && packaging/deb.sh target/release/nightload target/deb
set -euo pipefail
umask 022
binary=$(realpath "${1:?name the binary}")
mkdir -p "${2:?name the directory for the package}"
output_directory=$(realpath "$2")
cd "$(dirname "$0")/.."

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
root=$work/debian/nightload
share=$root/usr/share
install_file() { install -D -m 644 /dev/stdin "$1"; }

install -D --strip "$binary" "$root/usr/bin/nightload"
"$binary" generate man | gzip -9n | install_file "$share/man/man1/nightload.1.gz"
"$binary" generate completions bash | install_file "$share/bash-completion/completions/nightload"
"$binary" generate completions zsh | install_file "$share/zsh/vendor-completions/_nightload"
"$binary" generate completions fish | install_file "$share/fish/vendor_completions.d/nightload.fish"
"$binary" generate schema | install_file "$share/nightload/nightload.schema.json"
install_file "$root/lib/systemd/system/nightload@.service" <examples/monitoring/nightload@.service
{ cat LICENSE-MIT LICENSE-APACHE; packaging/notices.sh; } | install_file "$share/doc/nightload/copyright"
cp -r README.md ARCHITECTURE.md CHANGELOG.md docs examples "$share/doc/nightload"

# dpkg-shlibdeps must run in a source package.
touch "$work/debian/control"
libraries=$(cd "$work" && mkdir "$root/DEBIAN" && dpkg-shlibdeps -O "$root/usr/bin/nightload")
install_file "$root/DEBIAN/control" <<CONTROL
Package: nightload
Version: $("$binary" --version | cut -d ' ' -f 2)
Architecture: $(dpkg --print-architecture)
Maintainer: The nightload project
Section: database
Priority: optional
Installed-Size: $(du -sk "$root" | cut -f 1)
Depends: ${libraries#shlibs:Depends=}, tzdata
Recommends: ca-certificates
Description: keeps a data warehouse in step with its source
 Copies each table once, and from then on loads only what changed, by change
 data capture: into plain copies, or into a star schema with history.
CONTROL
dpkg-deb --root-owner-group --build "$root" "$output_directory"
