#!/usr/bin/env bash
# Installs the libraries that agents are written with: bash scripts/tools/agent_sdks.sh FOLDER
# FOLDER/bin/python borrows openai, anthropic and all else that it can from .venv.
set -euo pipefail

folder=${1:?usage: agent_sdks.sh FOLDER}
.venv/bin/python -m venv --clear --without-pip "$folder"
packages='import sysconfig; print(sysconfig.get_path("purelib"))'
.venv/bin/python -c "$packages" >"$("$folder/bin/python" -c "$packages")/borrowed.pth"

# What only LiteLLM's calls to AWS need is left out.
"$folder/bin/python" -m pip install --quiet --no-deps --no-compile \
    langchain==1.7.1 langchain-anthropic==1.9.3 langchain-openai==1.8.11 litellm==1.115.1 \
    openai-agents==0.30.0 cachetools==7.3.6 distro==1.9.0 fastuuid==0.14.0 h2==4.4.1 \
    hpack==4.2.0 httpcore==1.0.9 httpx==0.29.0 hyperframe==6.2.1 importlib_metadata==8.9.0 \
    jsonpatch==1.49 jsonpointer==3.13 jsonschema==4.26.0 jsonschema-specifications==2025.9.1 \
    langchain-core==1.9.7 langchain-protocol==0.0.22 langgraph==1.3.6 langgraph-checkpoint==4.4.2 \
    langgraph-prebuilt==1.2.0 langgraph-sdk==0.4.17 langsmith==0.18.3 mcp==2.4.1 mcp-types==2.4.1 \
    meteorjson==3.13.0 ormsgpack==1.13.1 pydantic-settings==2.16.4 PyJWT==2.15.1 \
    python-dotenv==1.2.5 python-multipart==0.0.37 referencing==0.37.0 requests-toolbelt==1.0.0 \
    rpds-py==2026.9.1 sse-starlette==5.0.0 starlette==1.11.2 tenacity==9.2.1 tiktoken==0.14.0 \
    uuid_utils==1.3.0 uvicorn==0.58.0 websockets==17.4 zipp==4.1.2 zstandard==0.26.0
