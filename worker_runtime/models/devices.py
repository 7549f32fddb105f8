"""Chooses the device, its number type and the platform that runs steps on it."""

import logging
import re

import torch

from worker_runtime.backend import LoadError
from worker_runtime.fast_paths import ON_CPU, parse_fast_paths
from worker_runtime.models.cuda_driver import find_driver
from worker_runtime.models.gpu.platform import GpuPlatform
from worker_runtime.models.plain.runner import CpuPlatform
from worker_runtime.models.torch_backend import Platform
from worker_runtime.settings import ModelSettings

log = logging.getLogger(__name__)


def choose_device(name: str) -> torch.device:
    """With auto, a GPU that torch cannot use is passed over, and the log says why."""
    match = re.fullmatch(r"auto|cpu|cuda(?::([0-9]{1,9}))?", name)
    if not match:
        raise LoadError(f"--device must be auto, cpu, cuda or cuda:N, not {name!r}")
    if name == "cpu":
        return torch.device("cpu")
    if problem := _driver_problem():
        if name != "auto":
            raise LoadError(f"--device {name} cannot be used: {problem}, or use --device cpu")
        log.warning("using the CPU, since %s", problem)
        return torch.device("cpu")
    if name == "auto":
        for index in range(_count_gpus()):
            if not (problem := _gpu_problem(index)):
                return torch.device("cuda", index)
            log.warning("not using cuda:%d, since %s", index, problem)
        return torch.device("cpu")
    index = int(match[1] or 0)
    if index >= _count_gpus():
        raise LoadError(
            f"--device {name} is not there: torch {torch.__version__} sees {_count_gpus()} CUDA "
            "devices; check the driver and CUDA_VISIBLE_DEVICES, or use --device cpu"
        )
    if problem := _gpu_problem(index):
        raise LoadError(f"--device {name} cannot be used: {problem}, or use --device cpu")
    return torch.device("cuda", index)


def count_usable_gpus() -> int:
    """The N for which `choose_device` takes each of cuda:0 to cuda:N-1."""
    gpus = 0 if _driver_problem() else _count_gpus()
    return next((index for index in range(gpus) if _gpu_problem(index)), gpus)


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    if name != "auto":
        return {"float32": torch.float32, "float16": torch.half, "bfloat16": torch.bfloat16}[name]
    if device.type == "cpu":
        return torch.float32
    return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16


def choose_platform(settings: ModelSettings, device: torch.device) -> Platform:
    if device.type == "cpu":
        return CpuPlatform(parse_fast_paths(settings.fast_paths) & ON_CPU)
    return GpuPlatform.whole(settings, device)


def _count_gpus() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def _driver_problem() -> str | None:
    """Why torch cannot use the GPUs that this machine has."""
    driver, built_for = find_driver(), torch.version.cuda
    if driver is None or not (driver.gpus or driver.error):
        return None
    if driver.error:
        return (
            f"the NVIDIA driver does not start (CUDA error {driver.error}): "
            "see that nvidia-smi works, and reboot if the driver was just updated"
        )
    if built_for is None:
        return f"torch {torch.__version__} is built without CUDA: install a build for {driver}"
    # A driver runs any later minor version of its own CUDA.
    if driver.cuda[0] < int(built_for.split(".")[0]):
        return (
            f"the NVIDIA driver is too old: it runs {driver}, and torch {torch.__version__} is "
            f"built for CUDA {built_for}: update the driver, or install a torch built for {driver}"
        )
    if not torch.cuda.is_available():
        return f"torch {torch.__version__} cannot start CUDA {built_for} on a driver for {driver}"
    return None


def _gpu_problem(index: int) -> str | None:
    """Machine code runs on later GPUs of one major version, and PTX on any later GPU."""
    capability = torch.cuda.get_device_capability(index)
    builds = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if not builds or any(
        (int(major), int(minor)) <= capability and (kind != "sm" or int(major) == capability[0])
        for kind, major, minor in builds
    ):
        return None
    return (
        f"torch {torch.__version__} has no code for {torch.cuda.get_device_name(index)}, of "
        f"compute capability {capability[0]}.{capability[1]}: install a torch that is built for it"
    )
