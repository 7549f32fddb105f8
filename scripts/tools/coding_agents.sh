#!/usr/bin/env bash
# Installs Claude Code and Codex as FOLDER/bin/claude and FOLDER/bin/codex. Usage: coding_agents.sh FOLDER
set -euo pipefail
command -v npm >/dev/null || { echo "Claude Code and Codex need npm" >&2; exit 1; }
mkdir -p "$1/bin"
cd "$1"

npm install --prefix . --no-save --no-audit --no-fund --ignore-scripts --loglevel error \
  @anthropic-ai/claude-code@2.1.358 @openai/codex@0.177.3

# npm picks the native programs for this platform. They run with an empty environment.
claude=(node_modules/@anthropic-ai/claude-code-*/claude)
codex=(node_modules/@openai/codex-*/vendor/*/bin/codex)
ln -sf "../${claude[0]}" bin/claude
ln -sf "../${codex[0]}" bin/codex
