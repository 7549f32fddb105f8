#!/usr/bin/env bash
# Installs nixl into the given folder, for tests to put on PYTHONPATH.
set -euo pipefail
folder=${1:?usage: nixl.sh FOLDER}

# Its dependencies would bring a build for each CUDA, and a second torch.
.venv/bin/python -m pip install --quiet --no-deps --no-compile --upgrade --target "$folder" \
    nixl==1.5.1 nixl-cu12==1.5.1
