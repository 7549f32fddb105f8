#!/usr/bin/env bash
# Trains the tiny checkpoint that calls tools: bash scripts/tools/tool_caller.sh FOLDER
set -euo pipefail
folder=${1:?usage: tool_caller.sh FOLDER}

rm -rf "$folder"
.venv/bin/python -m scripts.train_tool_caller "$folder"
