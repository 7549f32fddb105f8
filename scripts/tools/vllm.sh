#!/usr/bin/env bash
# Installs enough of vLLM to run its scheduler on a CPU: bash scripts/tools/vllm.sh FOLDER
# FOLDER/bin/python borrows torch, and all else that it can, from .venv.
set -euo pipefail

folder=$1
.venv/bin/python -m venv --clear --without-pip "$folder"
packages='import sysconfig; print(sysconfig.get_path("purelib"))'
.venv/bin/python -c "$packages" >"$("$folder/bin/python" -c "$packages")/borrowed.pth"

# With its own requirements vLLM would bring several gigabytes of CUDA libraries.
"$folder/bin/python" -m pip install --quiet --no-deps --no-compile \
    vllm==0.35.0 xgrammar==0.2.9 apache-tvm-ffi==0.1.11 compressed-tensors==0.20.1 \
    cachetools==8.0.5 cbor2==6.3.0 cloudpickle==3.1.3 llguidance==1.7.6 msgspec==0.23.0 \
    pillow==13.0.0 py-cpuinfo==9.0.0 pybase64==1.5.3 pyzmq==27.3.0 \
    blake3==1.0.12 einops==0.8.2 loguru==0.8.0 orjson==3.13.0 oss-harmony==0.0.12
