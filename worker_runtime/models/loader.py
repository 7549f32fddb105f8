"""Puts a backend together from the settings, with the cheap checks first."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
import xxhash

from worker_runtime.backend import LoadError, ModelCard, Sampling, Slice
from worker_runtime.models import memory
from worker_runtime.models.checkpoint.config import BUILT_IN, ModelConfig, parse_config
from worker_runtime.models.checkpoint.files import Checkpoint, first_line
from worker_runtime.models.checkpoint.text import read_text_config
from worker_runtime.models.checkpoint.weights import RandomWeights, StoredWeights, Weights
from worker_runtime.models.devices import choose_device, choose_dtype, choose_platform
from worker_runtime.models.kv_pool import PagedKvPool
from worker_runtime.models.native.transformer import Transformer
from worker_runtime.models.torch_backend import Platform, TorchBackend
from worker_runtime.settings import ModelSettings

Progress = Callable[[str], None]


class Loaded(NamedTuple):
    """A model on its device, for one backend or several."""

    card: ModelCard
    model: Transformer
    dtype: torch.dtype
    blocks: int  # that there is room for in each pool


def load_backend(settings: ModelSettings, progress: Progress) -> TorchBackend:
    device = choose_device(settings.device)
    with explaining_failures(settings, device):
        platform = choose_platform(settings, device)
        return assemble(settings, platform, load_model(settings, platform, progress), progress)


@contextmanager
def explaining_failures(settings: ModelSettings, device: torch.device) -> Iterator[None]:
    try:
        yield
    except (torch.OutOfMemoryError, MemoryError) as error:
        raise LoadError(
            f"{device} ran out of memory while loading {settings.model}: "
            "lower --kv-tokens, --memory-share or --batch-tokens, or free the device"
        ) from error
    except (OSError, torch.AcceleratorError) as error:
        raise LoadError(f"cannot load {settings.model} on {device}: {first_line(error)}") from error


def load_model(
    settings: ModelSettings, platform: Platform, progress: Progress, pools: int = 1
) -> Loaded:
    _set_threads(settings)
    device = platform.device
    dtype = choose_dtype(settings.dtype, device)
    free_bytes = memory.free_bytes(device)  # first of all, before sibling workers take any
    checkpoint = _find(settings, progress)
    raw = checkpoint.config() if checkpoint else BUILT_IN[settings.model]
    config = parse_config(raw)
    working_bytes = pools * platform.working_bytes(config, dtype)
    blocks = memory.plan_blocks(settings, config, device, dtype, free_bytes, working_bytes, pools)
    text = read_text_config(checkpoint, raw)

    weights: Weights
    if checkpoint and not settings.random_weights:
        weights = StoredWeights(checkpoint.weight_files(), device, dtype)
    else:
        weights = RandomWeights(device, dtype)
    progress(f"loading weights on {device} in {_name(dtype)}")
    model = Transformer(config, weights, platform.pack)
    fingerprint = _fingerprint(config, weights, dtype)
    card = ModelCard(fingerprint, config.context_tokens, config.vocab_size, *text)
    return Loaded(card, model, dtype, blocks)


def assemble(
    settings: ModelSettings, platform: Platform, loaded: Loaded, progress: Progress
) -> TorchBackend:
    """Call it on the thread that will launch steps, which owns CPU threads and cuDNN's plans."""
    _set_threads(settings)
    card, model, dtype, blocks = loaded
    progress(f"allocating {blocks * settings.block_tokens} tokens of KV")
    pool = PagedKvPool(model.config, blocks, settings.block_tokens, platform.device, dtype)
    progress("warming up")
    backend = TorchBackend(card, pool, model, platform.runner(model, pool.cache))
    # CUDA loads a kernel when it is first used, so use those of penalties, logprobs and feeding.
    everything = Sampling(presence_penalty=1, logprobs=1)
    backend.launch([Slice([0], 0, [0], everything, history=[0])])()
    backend.launch([Slice([0], 0, [0], Sampling(), fed_from=0)])()
    return backend


def _set_threads(settings: ModelSettings) -> None:
    if settings.threads is not None:
        torch.set_num_threads(settings.threads)


def _find(settings: ModelSettings, progress: Progress) -> Checkpoint | None:
    """The model's files. A built-in shape has none."""
    if settings.model not in BUILT_IN:
        return Checkpoint(settings.model, progress)
    if not settings.random_weights:
        raise LoadError(
            f"{settings.model} is a built-in shape with no weights: pass --random-weights, "
            f"or write ./{settings.model} for a folder of that name"
        )
    return None


def _fingerprint(config: ModelConfig, weights: Weights, dtype: torch.dtype) -> str:
    """Covers the config too, since equal weights give other KV under another RoPE."""
    return f"{xxhash.xxh3_64_hexdigest(f'{config} {weights.digest()}'.encode())}-{_name(dtype)}"


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
