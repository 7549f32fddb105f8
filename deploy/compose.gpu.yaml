# Moves the workers of compose.yaml to NVIDIA GPUs. The host needs the NVIDIA Container Toolkit.
#
#     docker compose -f deploy/compose.yaml -f deploy/compose.gpu.yaml up --build
#
# They share GPU 0. To give each its own, set DECODE_GPU=1 and BATON_MEMORY_SHARE=1.

x-environment: &environment
  BATON_DEVICE: cuda
  BATON_MEMORY_SHARE: ${BATON_MEMORY_SHARE:-0.5}

services:
  prefill:
    environment: *environment
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, device_ids: ["${PREFILL_GPU:-0}"], capabilities: [gpu]}

  decode:
    environment: *environment
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, device_ids: ["${DECODE_GPU:-0}"], capabilities: [gpu]}
