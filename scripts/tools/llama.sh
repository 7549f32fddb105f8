#!/bin/bash
# Installs llama.cpp's CPU build in FOLDER, and converts a small chat model for it.
set -euo pipefail
folder=${1:?usage: llama.sh FOLDER}
python=.venv/bin/python

if ! command -v micromamba >/dev/null; then
    echo "llama.sh needs micromamba on PATH, to install llama.cpp from conda-forge" >&2
    exit 1
fi

rm -rf "$folder"
mkdir -p "$folder"
micromamba create --quiet --yes --prefix "$PWD/$folder/env" -c conda-forge 'llama.cpp=9222=cpu*'
# What gguf itself needs is in .venv already.
$python -m pip install --quiet --no-compile --no-deps --target "$folder/python" gguf==0.19.0
PYTHONPATH="$folder/python" $python scripts/convert_to_gguf.py \
    HuggingFaceTB/SmolLM2-135M-Instruct "$folder/smollm2.gguf"
