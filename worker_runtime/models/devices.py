"""Chooses the device, its number type and the platform that runs steps on it."""

import importlib.util
import re

import torch

from worker_runtime.backend import LoadError
from worker_runtime.fast_paths import ON_CPU, parse_fast_paths
from worker_runtime.models.plain.runner import CpuPlatform
from worker_runtime.models.torch_backend import Platform
from worker_runtime.settings import ModelSettings


def choose_device(name: str) -> torch.device:
    match = re.fullmatch(r"auto|cpu|cuda(?::([0-9]{1,9}))?", name)
    if not match:
        raise LoadError(f"--device must be auto, cpu, cuda or cuda:N, not {name!r}")
    if name == "cpu":
        return torch.device("cpu")
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name == "auto" and not gpus:
        return torch.device("cpu")
    index = int(match[1] or 0)
    if index >= gpus:
        raise LoadError(
            f"--device {name} is not there: torch {torch.__version__} sees {gpus} CUDA devices; "
            "check the driver and CUDA_VISIBLE_DEVICES, or use --device cpu"
        )
    if not importlib.util.find_spec("triton"):
        raise LoadError("a GPU needs Triton: install it, or use --device cpu")
    return torch.device("cuda", index)


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    if name == "auto":
        return torch.bfloat16 if device.type == "cuda" else torch.float32
    return {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}[name]


def choose_platform(settings: ModelSettings, device: torch.device) -> Platform:
    if device.type == "cpu":
        return CpuPlatform(parse_fast_paths(settings.fast_paths) & ON_CPU)
    from worker_runtime.models.gpu.platform import CudaLane, GpuPlatform

    return GpuPlatform(settings, CudaLane(device))
