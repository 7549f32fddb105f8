#!/usr/bin/env bash
# Installs enough of vLLM to run its scheduler on a CPU: bash scripts/tools/vllm.sh FOLDER
# FOLDER/bin/python borrows torch, and all else that it can, from .venv.
set -euo pipefail

folder=$1
where='import sysconfig; print(sysconfig.get_path("purelib"))'
.venv/bin/python -m venv --clear --without-pip "$folder"
packages=$("$folder/bin/python" -c "$where")
.venv/bin/python -c "$where" >"$packages/borrowed.pth"

# With its own requirements vLLM would bring several gigabytes of CUDA libraries.
"$folder/bin/python" -m pip install --quiet --no-deps --no-compile \
    apache-tvm-ffi==0.1.11 blake3==1.0.12 cachetools==8.0.5 cbor2==6.3.0 \
    charset-normalizer==3.5.3 cloudpickle==3.1.3 compressed-tensors==0.20.1 einops==0.8.2 \
    llguidance==1.7.6 loguru==0.8.0 msgspec==0.23.0 orjson==3.13.0 oss-harmony==0.0.12 \
    pillow==13.0.0 py-cpuinfo==9.0.0 pybase64==1.5.3 pyzmq==27.3.0 requests==2.34.2 xgrammar==0.2.9

# Most of its wheel is compiled kernels, which are left packed.
"$folder/bin/python" -m pip download --quiet --no-deps --only-binary :all: --dest "$folder" \
    vllm==0.35.0
"$folder/bin/python" - "$folder"/vllm-*.whl "$packages" <<'END'
import sys, zipfile

with zipfile.ZipFile(sys.argv[1]) as wheel:
    wanted = [name for name in wheel.namelist() if name.endswith((".py", "/METADATA"))]
    wheel.extractall(sys.argv[2], wanted)
END
rm "$folder"/vllm-*.whl
