"""How much memory there is, and how many KV blocks to take from it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from worker_runtime.backend import LoadError
from worker_runtime.host.limits import host_memory
from worker_runtime.models.checkpoint.config import ModelShape
from worker_runtime.models.kv_pool import cache_shape
from worker_runtime.models.torch_backend import Platform
from worker_runtime.settings import ModelSettings

_GPU_FRACTION = 0.94  # the rest is for fragmentation, and for libraries that allocate on their own
_CPU_FRACTION = 0.5  # a CPU's memory is the whole machine's
_CPU_KV_BYTES = 4 << 30  # more than a CPU can attend to at a useful speed


class Budget(NamedTuple):
    """The memory that one process may spend on a model and its pools."""

    settings: ModelSettings
    platforms: Sequence[Platform]  # of one device, and each with a pool
    dtype: torch.dtype
    free_bytes: int

    def check_weights(self, elements: int) -> None:
        _check_fits(elements * self.dtype.itemsize, self.platforms[0].device, self.free_bytes)

    def plan_blocks(self, shape: ModelShape) -> int:
        settings, platforms, dtype, free = self
        device, pools = platforms[0].device, len(platforms)
        working_bytes = sum(platform.working_bytes(shape, dtype) for platform in platforms)
        return plan_blocks(settings, shape, device, dtype, free, working_bytes, pools)


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return host_memory().free_bytes


def weight_bytes(config: ModelShape, device: torch.device, dtype: torch.dtype) -> int:
    return config.weight_elements(on_gpu=device.type == "cuda") * dtype.itemsize


def _check_fits(needed_bytes: int, device: torch.device, free: int) -> None:
    if needed_bytes > free:
        raise LoadError(
            f"the model needs {_gib(needed_bytes)} and {device} has {_gib(free)} "
            "free: use a smaller model, --dtype or --batch-tokens"
        )


def plan_blocks(
    settings: ModelSettings,
    config: ModelShape,
    device: torch.device,
    dtype: torch.dtype,
    free: int,
    working_bytes: int,
    pools: int = 1,
) -> int:
    """The size of each pool, given the memory that was `free` before any weights were loaded.

    Workers that start together all see that same figure, so their shares add up.
    """
    block_bytes = pools * math.prod(cache_shape(config, 1, settings.block_tokens)) * dtype.itemsize
    model_bytes = weight_bytes(config, device, dtype) + working_bytes
    _check_fits(model_bytes + block_bytes, device, free)
    if settings.kv_tokens is not None:
        return _exact_blocks(settings.kv_tokens, settings, block_bytes, free - model_bytes)
    share = free * settings.memory_share
    if device.type == "cuda":
        room = share * _GPU_FRACTION - model_bytes
    else:
        room = min((share - model_bytes) * _CPU_FRACTION, _CPU_KV_BYTES)
    if room < block_bytes:
        raise LoadError(
            f"the model needs {_gib(model_bytes)} of this worker's {_gib(share)} on {device}, "
            "which leaves no room for KV: raise --memory-share, run fewer workers there, "
            "or set --kv-tokens"
        )
    usable = settings.max_sequences * -(-config.context_tokens // settings.block_tokens)
    return min(int(room // block_bytes), usable)


def _exact_blocks(kv_tokens: int, settings: ModelSettings, block_bytes: int, room: int) -> int:
    blocks = kv_tokens // settings.block_tokens
    if not blocks:
        raise LoadError(
            f"--kv-tokens must be at least --block-tokens, {settings.block_tokens}, not {kv_tokens}"
        )
    if blocks * block_bytes > room:
        raise LoadError(
            f"--kv-tokens {kv_tokens} needs {_gib(blocks * block_bytes)} and {_gib(room)} is free "
            f"beside the model: use at most {room // block_bytes * settings.block_tokens}"
        )
    return blocks


def _gib(size_bytes: float) -> str:
    return f"{size_bytes / 2**30:.2f} GiB"
