"""Splits a GPU's SMs between two streams, with CUDA's green contexts.

Streams that share SMs stall one another whatever their priority, since a running block is never
preempted. Green contexts share memory, modules and events with the primary one, so nothing else
has to know of them. torch's own wrapper cannot make two that are disjoint.
"""

import logging
from typing import Any

import torch

from worker_runtime.backend import LoadError
from worker_runtime.models.checkpoint.files import first_line
from worker_runtime.models.gpu.platform import CudaLane

log = logging.getLogger(__name__)

_DECODE_SHARE = 0.36  # 48 of an H100's 132, which can still draw most of its bandwidth
_GRANULE_SMS = 8


def split_lanes(device: torch.device, decode_sms: int | None) -> tuple[CudaLane, CudaLane]:
    """The decode worker's lane and the prefill worker's. If the split fails they share the SMs."""
    total = torch.cuda.get_device_properties(device).multi_processor_count
    if decode_sms is None:
        decode_sms = max(1, round(total * _DECODE_SHARE / _GRANULE_SMS)) * _GRANULE_SMS
    elif decode_sms > total - _GRANULE_SMS:
        raise LoadError(
            f"--decode-sms {decode_sms} leaves prefill too few of this GPU's {total} SMs: "
            f"use at most {total - _GRANULE_SMS}"
        )
    probe = torch.ones(64, 64, device=device)  # which also makes the primary context
    try:
        decode, prefill = _split(device, decode_sms)
        for lane in (decode, prefill):
            lane.enter()
            lane.time_ms(lambda: probe @ probe, graphed=True)
    except Exception as error:  # no bindings, an old driver, MIG or MPS: each fails its own way
        log.warning(
            "cannot split the GPU with green contexts (%s), so long prompts will stall decodes; "
            "one mixed worker may serve you better",
            first_line(error),
        )
        streams = [torch.cuda.Stream(device, priority) for priority in (-1, 0)]  # type: ignore[no-untyped-call]
        return CudaLane(device, streams[0]), CudaLane(device, streams[1])
    finally:
        torch.cuda.set_stream(torch.cuda.default_stream(device))
    log.info("split the GPU: %d SMs decode and %d prefill", decode.sms, prefill.sms)
    return decode, prefill


def _split(device: torch.device, decode_sms: int) -> list[CudaLane]:
    """The contexts last as long as the process."""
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

    gpu = call("cuDeviceGet", device.index)
    every = call("cuDeviceGetDevResource", gpu, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
    groups, _, rest = call("cuDevSmResourceSplitByCount", 1, every, 0, decode_sms)
    return [lane(groups[0]), lane(rest)]
