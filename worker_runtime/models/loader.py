"""Puts a backend together from the settings, with the cheap checks first."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import xxhash

from worker_runtime.backend import LoadError, ModelCard, Sampling, Slice
from worker_runtime.fast_paths import FastPath
from worker_runtime.models import memory
from worker_runtime.models.checkpoint.config import BUILT_IN, native_lacks, refuse_quantization
from worker_runtime.models.checkpoint.files import Checkpoint, first_line
from worker_runtime.models.checkpoint.text import read_text_config
from worker_runtime.models.devices import choose_device, choose_dtype, choose_platform
from worker_runtime.models.kv_pool import PagedKvPool
from worker_runtime.models.model_impl import BuiltModel, ModelImpl
from worker_runtime.models.native_impl import NativeImpl
from worker_runtime.models.torch_backend import Platform, TorchBackend
from worker_runtime.settings import ModelSettings

Progress = Callable[[str], None]


class Loaded(NamedTuple):
    """A model on its device, for one backend or several."""

    card: ModelCard
    built: BuiltModel
    dtype: torch.dtype
    blocks: int  # that there is room for in each pool


def load_backend(settings: ModelSettings, progress: Progress) -> TorchBackend:
    device = choose_device(settings.device)
    with explaining_failures(settings, device):
        platform = choose_platform(settings, device)
        return assemble(settings, platform, load_model(settings, [platform], progress), progress)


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
    settings: ModelSettings, platforms: Sequence[Platform], progress: Progress
) -> Loaded:
    """There is a platform for each backend that will share the model."""
    _set_threads(settings)
    device = platforms[0].device
    dtype = choose_dtype(settings.dtype, device)
    free_bytes = memory.free_bytes(device)  # first of all, before sibling workers take any
    checkpoint, raw = find_model(settings, progress)
    impl = _choose_impl(settings, raw, progress)
    budget = memory.Budget(settings, platforms, dtype, free_bytes)
    impl.check_memory(budget)
    text = read_text_config(checkpoint, raw)

    files = checkpoint.weight_files() if checkpoint and not settings.random_weights else None
    progress(f"loading weights on {device} in {_name(dtype)}")
    built = impl.build(files, platforms[0], dtype, progress)
    config = built.shape
    fingerprint = f"{xxhash.xxh3_64_hexdigest(built.identity.encode())}-{_name(dtype)}"
    card = ModelCard(fingerprint, config.context_tokens, config.vocab_size, *text)
    return Loaded(card, built, dtype, budget.plan_blocks(config))


def assemble(
    settings: ModelSettings, platform: Platform, loaded: Loaded, progress: Progress
) -> TorchBackend:
    """Call it on the thread that will launch steps, which owns CPU threads and cuDNN's plans."""
    _set_threads(settings)
    card, built, dtype, blocks = loaded
    progress(f"allocating {blocks * settings.block_tokens} tokens of KV")
    ipc = FastPath.CUDA_IPC in platform.fast_paths
    pool = PagedKvPool(built.shape, blocks, settings.block_tokens, platform.device, dtype, ipc)
    progress("warming up")
    backend = TorchBackend(card, pool, built.model, built.make_runner(platform, pool.cache))
    # CUDA loads a kernel when it is first used, so use those of every part of sampling.
    everything = Sampling(1, presence_penalty=1, logprobs=1, min_p=0.5, logit_bias={0: 1})
    any_token = b"\xff" * -(-card.vocab_size // 8)
    for sampling in (everything, Sampling(1, min_p=0.5)):  # in float32, and in the model's type
        backend.launch([Slice([0], 0, [0], sampling, history=[0])], lambda: {0: any_token})()
    backend.launch([Slice([0], 0, [0], Sampling(), fed_from=0)])()
    return backend


def _set_threads(settings: ModelSettings) -> None:
    if settings.threads is not None:
        torch.set_num_threads(settings.threads)


def find_model(
    settings: ModelSettings, progress: Progress
) -> tuple[Checkpoint | None, Mapping[str, Any]]:
    """The model's files, of which a built-in shape has none, and its config."""
    if settings.model not in BUILT_IN:
        checkpoint = Checkpoint(settings.model, progress)
        return checkpoint, checkpoint.config()
    if not settings.random_weights:
        raise LoadError(
            f"{settings.model} is a built-in shape with no weights: pass --random-weights, "
            f"or write ./{settings.model} for a folder of that name"
        )
    return None, BUILT_IN[settings.model]


def _choose_impl(settings: ModelSettings, raw: Mapping[str, Any], progress: Progress) -> ModelImpl:
    refuse_quantization(raw)
    if settings.model_impl == "transformers":
        reason = "as --model-impl asks"
    elif settings.model_impl == "auto" and (lacking := native_lacks(raw)):
        reason = f"since Baton's own forward pass lacks {lacking}"
    else:
        native = NativeImpl(raw)
        progress("running Baton's own forward pass")
        return native
    progress(f"running transformers' model code with Baton's attention, {reason}")
    # Importing transformers' models takes seconds.
    from worker_runtime.models.transformers_impl.impl import TransformersImpl

    return TransformersImpl(settings, raw)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
