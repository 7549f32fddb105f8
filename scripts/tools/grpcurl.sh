#!/usr/bin/env bash
# Installs grpcurl as FOLDER/bin/grpcurl. Usage: grpcurl.sh FOLDER
set -euo pipefail
command -v micromamba >/dev/null || { echo "install micromamba, which fetches grpcurl" >&2; exit 1; }

rm -rf "$1"
micromamba create --yes --quiet --prefix "$(realpath -m "$1")" -c conda-forge --no-deps grpcurl=1.9.3
