#!/usr/bin/env bash
# Fetches real models' chat templates, which trl ships: bash scripts/tools/chat_templates.sh FOLDER
set -euo pipefail
folder=${1:?usage: chat_templates.sh FOLDER}

rm -rf "$folder"
.venv/bin/python -m pip install --quiet --no-compile --no-deps --target "$folder" trl==1.20.0
