"""How large a GPU's passes and graphs are, for the phases that a worker prepares for."""

import torch

from worker_runtime.models.checkpoint.config import ModelShape
from worker_runtime.models.plain.attention import attention_bytes
from worker_runtime.models.plain.runner import PASS_TOKENS
from worker_runtime.settings import ModelSettings, Phase

GRAPH_TOKENS = 512  # a longer step of a large model outlasts the launching of its kernels

_MAX_PASS_TOKENS = 16384
_DECODE_ROWS = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, GRAPH_TOKENS + 1, 32))
_MIXED_ROWS = (16, *range(32, GRAPH_TOKENS + 1, 32))
_RUNTIME_BYTES = 1 << 30  # workspaces, compiled kernels, partial results and buffers


def pass_tokens(settings: ModelSettings) -> int:
    """A prompt that reaches a worker that only decodes is cut into small passes."""
    chunk = settings.batch_tokens
    if Phase.PREFILL not in settings.phases:
        chunk = min(chunk, GRAPH_TOKENS)
    return min(chunk + settings.max_sequences, _MAX_PASS_TOKENS)


def decode_graph_rows(settings: ModelSettings) -> set[int]:
    wanted = Phase.DECODE in settings.phases
    return {min(rows, settings.max_sequences) for rows in _DECODE_ROWS if wanted}


def mixed_graph_rows(settings: ModelSettings) -> set[int]:
    wanted = Phase.PREFILL | Phase.DECODE in settings.phases
    return {min(rows, pass_tokens(settings)) for rows in _MIXED_ROWS if wanted}


def working_bytes(
    settings: ModelSettings, shape: ModelShape, dtype: torch.dtype, graphs: bool
) -> int:
    # Graphs keep activations of their own.
    graph_rows = decode_graph_rows(settings) | mixed_graph_rows(settings) if graphs else set()
    return _pass_bytes(settings, shape, dtype, pass_tokens(settings) + max(graph_rows, default=0))


def plain_working_bytes(
    settings: ModelSettings, shape: ModelShape, dtype: torch.dtype, device_bytes: int
) -> int:
    """Without Triton, attention takes memory by the context, which is no longer than the pool."""
    kv_size = 2 * shape.kv_heads * shape.head_dim
    pool_tokens = settings.kv_tokens or device_bytes // (shape.layers * kv_size * dtype.itemsize)
    longest = min(shape.context_tokens, pool_tokens)
    attending = attention_bytes(PASS_TOKENS, longest, kv_size, dtype.itemsize)
    return _pass_bytes(settings, shape, dtype, PASS_TOKENS) + attending


def _pass_bytes(settings: ModelSettings, shape: ModelShape, dtype: torch.dtype, tokens: int) -> int:
    # Logits, with room for the copies that penalties and logprobs make.
    logit_bytes = settings.max_sequences * shape.vocab_size * (2 * dtype.itemsize + 12)
    return tokens * shape.activations_per_token * dtype.itemsize + logit_bytes + _RUNTIME_BYTES
