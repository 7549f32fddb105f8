#!/usr/bin/env bash
# Installs a vLLM that runs on a CPU: bash scripts/tools/vllm.sh FOLDER
# FOLDER/bin/python borrows torch, and all else that it can, from .venv.
# scripts/vllm_cpu/serve.sh starts its server.
set -euo pipefail

folder=$1
where='import sysconfig; print(sysconfig.get_path("purelib"))'
.venv/bin/python -m venv --clear --without-pip "$folder"
packages=$("$folder/bin/python" -c "$where")
.venv/bin/python -c "$where" >"$packages/borrowed.pth"

# With its own requirements vLLM would bring several gigabytes of CUDA libraries.
engine=(
    apache-tvm-ffi==0.1.11 blake3==1.0.12 cachetools==8.0.5 cbor2==6.3.0
    charset-normalizer==3.5.3 cloudpickle==3.1.3 compressed-tensors==0.20.1 einops==0.8.2
    llguidance==1.7.6 loguru==0.8.0 msgspec==0.23.0 orjson==3.13.0 oss-harmony==0.0.12
    pillow==13.0.0 py-cpuinfo==9.0.0 pybase64==1.5.3 pyzmq==27.3.0 requests==2.34.2 xgrammar==0.2.9
)
server=(
    fastapi==0.136.3 httpcore==1.0.9 httpx==0.29.0 ijson==3.6.0 jmespath==1.1.0 jsonschema==4.26.0
    jsonschema-specifications==2025.9.1 lark==1.2.2 model-hosting-container-standards==0.1.16
    partial-json-parser==0.2.1.1.post7 prometheus-fastapi-instrumentator==8.1.0
    python-json-logger==4.2.0 python-multipart==0.0.37 referencing==0.37.0 rpds-py==2026.9.1
    setproctitle==1.3.8 starlette==1.11.2 uvicorn==0.58.0 watchfiles==1.3.0
)
parsers=(mistral-common==1.13.1 pycountry==26.2.16 pydantic-extra-types==2.11.1 tiktoken==0.14.0)
connector=(nixl==1.5.1 nixl-cu12==1.5.1)
"$folder/bin/python" -m pip install --quiet --no-deps --no-compile \
    "${engine[@]}" "${server[@]}" "${parsers[@]}" "${connector[@]}"

# Most of its wheel is compiled kernels, which are left packed.
"$folder/bin/python" -m pip download --quiet --no-deps --only-binary :all: --dest "$folder" \
    vllm==0.35.0
"$folder/bin/python" - "$folder"/vllm-*.whl "$packages" <<'END'
import sys, zipfile

with zipfile.ZipFile(sys.argv[1]) as wheel:
    wanted = [name for name in wheel.namelist() if name.endswith((".py", ".jinja", "/METADATA"))]
    wheel.extractall(sys.argv[2], wanted)
END
rm "$folder"/vllm-*.whl

# vLLM learns of a platform from an entry point. Only serve.sh puts this one on the path, as the
# benchmarks want vLLM's scheduler with no platform's changes.
entry=$folder/platform/torch_platform-1.dist-info
mkdir -p "$entry"
printf 'Name: torch_platform\nVersion: 1\n' >"$entry/METADATA"
printf '[vllm.platform_plugins]\ntorch = torch_entry:platform\n' >"$entry/entry_points.txt"
echo 'def platform(): return "torch_platform.TorchPlatform"' >"$folder/platform/torch_entry.py"
