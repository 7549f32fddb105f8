#!/usr/bin/env bash
# Unpacks Debian's Prometheus and promtool into the given folder. The package is not installed,
# so no service starts. Its version is the one that the machine's Debian release has pinned.
set -euo pipefail
folder=$(realpath -m "$1")
command -v apt-get >/dev/null || { echo "Prometheus comes from Debian, and apt-get is missing" >&2; exit 1; }

rm -rf "$folder"
mkdir -p "$folder/bin" "$folder/unpacked"
cd "$folder/unpacked"
if ! apt-get download -qq prometheus 2>/dev/null; then
    as_root=()
    [ "$(id -u)" = 0 ] || as_root=(sudo)
    "${as_root[@]}" apt-get -o DPkg::Lock::Timeout=300 -qq update
    apt-get download -qq prometheus
fi
dpkg-deb --extract prometheus_*.deb .
if [ ! -e usr/bin/promtool ]; then # a package of its own since Debian 13
    apt-get download -qq promtool
    dpkg-deb --extract promtool_*.deb .
fi
mv usr/bin/prometheus usr/bin/promtool ../bin
cd ..
rm -r unpacked
