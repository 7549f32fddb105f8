"""Splits a GPU's SMs between two streams, with CUDA's green contexts.

Streams that share SMs stall one another whatever their priority, since a running block is never
preempted. Green contexts share memory, modules and events with the primary one, so nothing else
has to know of them. torch's own wrapper cannot make two that are disjoint.
"""

import logging
from typing import Any

import torch

from worker_runtime.backend import LoadError
from worker_runtime.fast_paths import FastPath
from worker_runtime.models.checks.in_use import PathsInUse
from worker_runtime.models.gpu.lane import CudaLane

log = logging.getLogger(__name__)

_DECODE_SHARE = 0.36  # 48 of an H100's 132, which can still draw most of its bandwidth
_GRANULE_SMS = 8


def choose_decode_sms(device: torch.device, asked: int | None) -> int:
    total = torch.cuda.get_device_properties(device).multi_processor_count
    if asked is None:
        return max(1, round(total * _DECODE_SHARE / _GRANULE_SMS)) * _GRANULE_SMS
    if asked > total - _GRANULE_SMS:
        raise LoadError(
            f"--decode-sms {asked} leaves prefill too few of this GPU's {total} SMs: "
            f"use at most {total - _GRANULE_SMS}"
        )
    return asked


def split_lanes(in_use: PathsInUse, decode_sms: int) -> list[CudaLane]:
    """The decode worker's lane and the prefill worker's. Without green contexts they share SMs."""
    device = in_use.device
    lanes = in_use.attempt(FastPath.GREEN_CONTEXTS, lambda: _tried(green_lanes(device, decode_sms)))
    if lanes is None:
        log.warning(
            "the GPU is not split, so long prompts will stall decodes; "
            "one mixed worker may serve you better"
        )
        return [CudaLane(device, torch.cuda.Stream(device, priority)) for priority in (-1, 0)]  # type: ignore[no-untyped-call]
    log.info("split the GPU: %d SMs decode and %d prefill", *(lane.sms for lane in lanes))
    telling = [lane.telling_cublas() for lane in lanes]
    return in_use.attempt(FastPath.CUBLAS_SM_TARGET, lambda: _tried(telling)) or lanes


def _tried(lanes: list[CudaLane]) -> list[CudaLane]:
    for lane in lanes:
        with lane.visiting():
            torch.ones(64, 64, device=lane.device).matrix_power(2)
    return lanes


def green_lanes(device: torch.device, decode_sms: int) -> list[CudaLane]:
    """The decode lane and the prefill lane. Their contexts last as long as the process."""
    from cuda.bindings import driver  # type: ignore[import-not-found,unused-ignore]

    def call(name: str, *arguments: Any) -> Any:
        status, *results = getattr(driver, name)(*arguments)
        if status != driver.CUresult.CUDA_SUCCESS:
            raise RuntimeError(f"{name} gave {status.name}")
        return results if len(results) > 1 else results[0]

    def lane(sms: Any) -> CudaLane:
        description = call("cuDevResourceGenerateDesc", [sms], 1)
        flags = driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
        context = call("cuGreenCtxCreate", description, gpu, flags)
        flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
        handle = int(call("cuGreenCtxStreamCreate", context, flags, 0))
        return CudaLane(device, torch.cuda.ExternalStream(handle, device), sms.sm.smCount)  # type: ignore[no-untyped-call]

    torch.cuda.synchronize(device)  # which makes the primary context, if there is none yet
    gpu = call("cuDeviceGet", device.index)
    every = call("cuDeviceGetDevResource", gpu, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
    groups, _, rest = call("cuDevSmResourceSplitByCount", 1, every, 0, decode_sms)
    return [lane(groups[0]), lane(rest)]
