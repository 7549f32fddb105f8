"""The doctor's questions that need torch. Each is asked in a child process."""

import logging

import torch

from worker_runtime import models
from worker_runtime.fast_paths import FastPath, FastPaths
from worker_runtime.models import loader, memory
from worker_runtime.models.checkpoint.config import ModelConfig, native_lacks, parse_config
from worker_runtime.models.checks.case import STAND_IN, Case
from worker_runtime.models.devices import choose_device, choose_dtype
from worker_runtime.models.gpu import checks
from worker_runtime.models.plain.ops import check_packing
from worker_runtime.settings import ModelSettings

log = logging.getLogger(__name__)


def find_config(settings: ModelSettings) -> ModelConfig:
    """The shape to check on. A model that runs in transformers' code is checked as it loads."""
    _, raw = loader.find_model(settings, log.info)
    return STAND_IN if native_lacks(raw) else parse_config(raw)


def find_device(settings: ModelSettings, config: ModelConfig) -> tuple[Case, str]:
    """What a worker would choose, and that in words."""
    log.info("choosing a device")
    device = choose_device(settings.device)
    case = Case.of(settings, device, choose_dtype(settings.dtype, device), config)
    if device.type == "cpu":
        kind = f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    else:
        gpu = torch.cuda.get_device_properties(device)
        kind = (
            f"{gpu.name}, compute capability {gpu.major}.{gpu.minor}, "
            f"{gpu.multi_processor_count} SMs, torch's CUDA {torch.version.cuda}"
        )
    free_gib = memory.free_bytes(device) / 2**30
    return case, f"{device} ({kind}), {free_gib:.1f} GiB free, in {case.dtype}"


def check_path(case: Case, path: FastPath, passed: FastPaths) -> str:
    if path is FastPath.PACKED_WEIGHTS:
        return check_packing(getattr(torch, case.dtype))
    return checks.check_path(case, path, passed)


def load(settings: ModelSettings) -> str:
    """Loads the model as a worker does, which ends with a few steps."""
    backend = models.load(settings, log.info)
    kv_tokens = backend.kv.blocks * settings.block_tokens
    context_tokens = backend.card.context_tokens
    return f"it loads, with KV for {kv_tokens:,} tokens and a context of {context_tokens:,}"
