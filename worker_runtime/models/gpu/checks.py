"""Checks each of a GPU's fast paths against plain torch. Workers and the doctor both run these."""

import importlib.util
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from worker_runtime.fast_paths import NEEDS, FastPath, FastPaths
from worker_runtime.models.checks.agreement import compare, describe
from worker_runtime.models.checks.case import Case
from worker_runtime.models.checks.isolation import Child
from worker_runtime.models.checks.verdict import CheckError, Outcome
from worker_runtime.models.gpu import green
from worker_runtime.models.gpu.lane import CudaLane
from worker_runtime.models.gpu.reference import Reference
from worker_runtime.models.plain.runner import PlainRunner
from worker_runtime.models.sharing import CudaRegion

log = logging.getLogger(__name__)

# For `Child.call`.
PLAIN = f"{__name__}:check_plain"
PATH = f"{__name__}:check_path"

_SHARED = list(range(256))


def check_plain(case: Case) -> None:
    """That this process can use the device at all, so that no fast path is blamed if it cannot."""
    _enter(case)
    reference = Reference(case)
    x, y = reference.noise(2, 64, 64)
    exact = (x.cpu().float() @ y.cpu().float()).to(x.dtype)
    compare("a product against the CPU's", lambda: (x @ y).cpu(), exact)
    log.info("running a step in plain torch")
    reference.step(PlainRunner(reference.model, reference.cache), reference.slices((5, 3), (9, 1)))


def check_path(case: Case, path: FastPath, passed: FastPaths) -> str:
    """A `sequence.Check`."""
    device = _enter(case)
    if path is FastPath.CUDA_IPC:
        return _check_ipc(case, device)
    if FastPath.TRITON in (path, NEEDS.get(path)):
        _require_triton(device)
        from worker_runtime.models.gpu.kernel_checks import KernelChecks

        return describe([*KernelChecks(Reference(case), CudaLane(device), passed).of(path)])
    log.info("splitting the GPU")
    lanes = green.green_lanes(device, green.choose_decode_sms(device, case.decode_sms))
    if path is FastPath.CUBLAS_SM_TARGET:
        lanes = [lane.telling_cublas() for lane in lanes]
    errors = [error for lane in lanes for error in _check_lane(case, lane, passed)]
    return f"{describe(errors)}, on {lanes[0].sms} and {lanes[1].sms} SMs"


def read_shared(device: str, handle: Mapping[str, Any]) -> list[int]:
    log.info("mapping another process's memory")
    return CudaRegion(1, torch.device(device)).open(handle).tolist()


def _enter(case: Case) -> torch.device:
    device = torch.device(case.device)
    log.info("starting on %s", device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    torch.backends.cuda.enable_cudnn_sdp(False)  # or cuDNN would be checked against itself
    return device


def _require_triton(device: torch.device) -> None:
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:
        reason = f"it needs compute capability 8.0, and this GPU has {major}.{minor}"
        raise CheckError(Outcome.NOT_APPLICABLE, reason)
    if not importlib.util.find_spec("triton"):
        raise CheckError(Outcome.NOT_APPLICABLE, "Triton is not installed")


def _check_lane(case: Case, lane: CudaLane, passed: FastPaths) -> Iterator[float]:
    """Libraries choose kernels for the whole GPU, and some of those may not fit a part of it."""
    reference = Reference(case)
    x, weight = reference.noise(min(case.batch_tokens, 4096), 1024), reference.noise(1024, 1024)
    product = x @ weight
    with lane.visiting():
        yield compare(f"a product on {lane.sms} SMs", lambda: x @ weight, product)
        if FastPath.TRITON not in passed:
            yield from reference.compare_steps(PlainRunner(reference.model, reference.cache))
            return
        from worker_runtime.models.gpu.kernel_checks import KernelChecks

        yield from KernelChecks(reference, lane, passed).together()


def _check_ipc(case: Case, device: torch.device) -> str:
    log.info("sharing memory with another process")
    region = CudaRegion(len(_SHARED), device)
    region.data.copy_(torch.tensor(_SHARED, dtype=torch.uint8))
    handle = region.export()
    with Child(case.fast_path_timeout_s) as peer:
        if peer.call(f"{__name__}:read_shared", case.device, handle) != _SHARED:
            raise CheckError(Outcome.WRONG, "another process read other bytes than were written")
    return "another process read what was written"
