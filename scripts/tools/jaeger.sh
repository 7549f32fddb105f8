#!/usr/bin/env bash
# Installs Jaeger from conda-forge into the given folder.
set -euo pipefail
command -v micromamba >/dev/null || { echo "Jaeger is installed with micromamba, which is missing" >&2; exit 1; }
rm -rf "$1"
micromamba create --quiet --yes --prefix "$(realpath -m "$1")" -c conda-forge jaeger-all-in-one=1.31.0
