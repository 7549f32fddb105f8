"""Runs a transformers model's forward passes over a KV pool."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from worker_runtime.fast_paths import FastPath
from worker_runtime.models.batch import Batch
from worker_runtime.models.plain import attention as plain
from worker_runtime.models.sampling import plain as plain_sampling
from worker_runtime.models.staging import Staging
from worker_runtime.models.torch_backend import Platform
from worker_runtime.models.transformers_impl import interface
from worker_runtime.models.transformers_impl.model import TransformersModel

# Takes [rows, heads, head_dim] queries and a layer's part of the pool, which has the rows' KV.
Attend = Callable[[Tensor, Tensor, plain.Scoring], Tensor]


class Kernels(Protocol):
    """What the `triton` fast path changes."""

    def prepare(self, batch: Batch, staging: Staging) -> Attend: ...

    def pick(self, *arguments: Tensor) -> Tensor:
        """See `sampler.Pick`."""


class TorchKernels:
    def __init__(self, pool: Tensor) -> None:
        self._pool = pool

    def prepare(self, batch: Batch, staging: Staging) -> Attend:
        groups = cache(partial(plain.make_groups, batch, self._pool))  # by window
        return lambda queries, kv, scoring: plain.attend(
            queries, kv.flatten(0, 1), groups(scoring.window), scoring
        )

    def pick(self, *arguments: Tensor) -> Tensor:
        return plain_sampling.pick(*arguments)


class TransformersRunner:
    overlaps = False  # model code may wait for the device, as most mixtures of experts do

    def __init__(self, model: TransformersModel, platform: Platform, pool: Tensor) -> None:
        self._model = model
        self._pool = pool
        self._lane = platform.lane
        self._picks_rows = "logits_to_keep" in inspect.signature(model.module.forward).parameters
        self._kernels: Kernels = TorchKernels(pool)
        if self._lane:
            torch.cuda.synchronize(platform.device)  # the weights were written on another stream
        if self._lane and FastPath.TRITON in platform.fast_paths:
            from worker_runtime.models.transformers_impl.triton_kernels import TritonKernels

            self._kernels = TritonKernels(pool, self._lane.sms)
        self.pass_tokens = platform.pass_tokens
        self.pick = self._kernels.pick
        self.enter()

    def enter(self) -> None:
        if self._lane:
            self._lane.enter()

    def forward(self, batch: Batch, staging: Staging, previous: Tensor) -> Tensor:
        arrays = (batch.token_ids, batch.positions, batch.slots, batch.sampled_rows)
        token_ids, positions, slots, rows = map(staging.upload, arrays)
        batch.feed(token_ids, previous)
        attend = self._kernels.prepare(batch, staging)
        attention = _PagedAttention(self._model, self._pool, slots, attend)
        run = partial(interface.run, self._model.module, attention, token_ids, positions)
        return run(logits_to_keep=rows) if self._picks_rows else run()[rows]


class _PagedAttention:
    """For one pass. The model calls it once for each layer, in the order that was traced."""

    def __init__(
        self, model: TransformersModel, pool: Tensor, slots: Tensor, attend: Attend
    ) -> None:
        self._layers = zip(model.attention_layers, pool, strict=True)
        self._slots = slots
        self._attend = attend

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Any, arguments: dict[str, Any]
    ) -> Tensor:
        layer, kv = next(self._layers)
        kv_heads, head_dim = kv.shape[3:]

        def by_row(states: Tensor) -> Tensor:
            """Zeros that widen a head change no score."""
            rows = states[0].transpose(0, 1).to(kv.dtype)
            return F.pad(rows, (0, padding)) if (padding := head_dim - rows.shape[2]) else rows

        new_kv = torch.stack([by_row(key), by_row(value)], dim=1)
        if layer.kv_heads < kv_heads:
            new_kv = new_kv.repeat_interleave(kv_heads // layer.kv_heads, dim=2)
        kv.flatten(0, 1).index_copy_(0, self._slots, new_kv)
        out = self._attend(by_row(query).contiguous(), kv, layer.scoring)
        return out.view(1, -1, layer.heads, head_dim)[..., : value.shape[3]].contiguous()
