"""How much host memory a worker takes for swaps and for its cache."""

import logging
from pathlib import Path
from typing import NamedTuple

from worker_runtime.backend import KvPool, LoadError
from worker_runtime.host.claims import Claim
from worker_runtime.host.limits import MemoryLimit, host_memory
from worker_runtime.settings import WorkerSettings

log = logging.getLogger(__name__)

MAX_CACHED_BLOCKS = 2**21  # their hashes take a quarter of the largest Hello

_MAX_UINT32 = 2**32 - 1
_USABLE_FRACTION = 0.8  # of free memory, for all workers together
_OWN_FRACTION = 0.5  # of a worker's share of that, which leaves room for workers that start later
_LEAST_FRACTION = 0.02  # is left to a worker whatever others claim, since few fill all of it
_MAX_DEVICE_POOLS = 16  # for a model with small blocks, their index would outweigh them


class HostBudget(NamedTuple):
    """In blocks. The first two are one budget, as in `Budgets`."""

    swap: int = 0
    cache: int = 0
    max_cached: int = 0  # with what the cache borrows. 0: it is off.
    slots: int = 0  # to map: the budget, unless swaps were promised more than the machine has


def claim_host_memory(
    settings: WorkerSettings, pool: KvPool, claim: Claim, workers: int = 1
) -> HostBudget:
    """`workers` is how many of them divide `settings.memory_share`."""
    on_gpu = pool.pinner is not None
    # These are all the GPUs that a container was given, whatever CUDA_VISIBLE_DEVICES hides.
    gpus = len(list(Path("/dev").glob("nvidia[0-9]*"))) if on_gpu else 0
    share = settings.memory_share / workers / max(gpus, 1)
    untouched_bytes = 0 if on_gpu else pool.blocks * pool.block_bytes
    with claim.choosing() as claimed_bytes:
        memory = host_memory()
        memory = memory._replace(free_bytes=memory.free_bytes - untouched_bytes)
        budget = plan_host_memory(settings, pool, memory, share, claimed_bytes)
        claim.size_bytes = untouched_bytes + budget.max_cached * pool.block_bytes
    if budget.max_cached:
        gib = budget.max_cached * pool.block_bytes / 2**30
        tokens = budget.max_cached * settings.block_tokens
        log.info("the host cache may take %.2f GiB, for %d tokens", gib, tokens)
    elif settings.host_cache_gib != 0:
        log.warning("there is no memory for a host cache: free some, or set --host-cache-gib")
    return budget


def plan_host_memory(
    settings: WorkerSettings, pool: KvPool, memory: MemoryLimit, share: float, claimed_bytes: int
) -> HostBudget:
    """`share` is this worker's of the machine, and `claimed_bytes` what others mean to fill."""
    block_bytes, given_gib = pool.block_bytes, settings.host_cache_gib
    swap = int(min(settings.host_swap_gib * 2**30 / block_bytes, _MAX_UINT32))
    usable_bytes = memory.free_bytes * _USABLE_FRACTION
    unclaimed_bytes = max(usable_bytes - claimed_bytes, usable_bytes * _LEAST_FRACTION)
    fitting = max(0, int(min(usable_bytes * share, unclaimed_bytes) // block_bytes))
    if given_gib is None:
        own = int(fitting * _OWN_FRACTION)
        max_cached = min(own, _MAX_DEVICE_POOLS * pool.blocks, MAX_CACHED_BLOCKS)
        cache = max(0, max_cached - swap)
    else:
        cache = min(int(given_gib * 2**30 // block_bytes), MAX_CACHED_BLOCKS)
        # It borrows what fits. Swaps are promised their room whether or not the machine has it.
        max_cached = min(cache + swap, max(cache, fitting), MAX_CACHED_BLOCKS) if given_gib else 0
    return HostBudget(swap, cache, max_cached, min(swap + cache, memory.total_bytes // block_bytes))


def check_host_cache_fits(settings: WorkerSettings) -> None:
    cache_gib, memory = settings.host_cache_gib or 0, host_memory()
    if cache_gib * 2**30 > memory.total_bytes:
        raise LoadError(
            f"--host-cache-gib is {cache_gib:g}, and this machine or container has "
            f"{memory.total_bytes / 2**30:.2f} GiB of memory: lower it, or leave it out"
        )
