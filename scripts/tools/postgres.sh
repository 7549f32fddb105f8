#!/usr/bin/env bash
# Installs PostgreSQL from conda-forge into the given folder.
set -euo pipefail
command -v micromamba >/dev/null || { echo "PostgreSQL is installed with micromamba, which is missing" >&2; exit 1; }
rm -rf "$1"
# Copies, since links into a private package cache would be closed to the user that runs the server.
micromamba create --quiet --yes --always-copy --prefix "$(realpath -m "$1")" -c conda-forge postgresql=18.6
