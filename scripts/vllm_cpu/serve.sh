#!/usr/bin/env bash
# `vllm serve` on this CPU and on loopback, after `make tools`:
#   bash scripts/vllm_cpu/serve.sh HuggingFaceTB/SmolLM2-135M-Instruct --port 9000 [vLLM's flags]
set -euo pipefail

here=$(cd "$(dirname "$0")" && pwd)
root=$here/../..
tool=${VLLM_FOLDER:-$root/build/tools/vllm}

export PYTHONPATH=$root:$here:$tool/platform
export VLLM_CACHE_ROOT=$tool/cache OMP_NUM_THREADS=1 VLLM_CPU_OMP_THREADS_BIND=nobind
export TORCHDYNAMO_DISABLE=1 # torch.compile would need a C++ compiler, and minutes
export VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1
export VLLM_HOST_IP=127.0.0.1 VLLM_NIXL_SIDE_CHANNEL_HOST=127.0.0.1
export GLOO_SOCKET_IFNAME=lo UCX_NET_DEVICES=lo UCX_TLS=tcp,self

exec "$tool/bin/python" -m vllm.entrypoints.cli.main serve "$1" --host 127.0.0.1 \
    --dtype float32 --enforce-eager --block-size 32 --kv-cache-memory-bytes 400M "${@:2}"
