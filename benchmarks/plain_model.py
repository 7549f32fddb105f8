"""The baseline of step_times.py: torch's fused operations and CUDA graphs, with no tuning.

It has no host work and no paging, and at each point it gets the faster of torch's attention
backends. So it is a little stronger than a plain engine could be.
"""

import contextlib
import functools
import statistics
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

from worker_runtime.models.checkpoint.config import ModelConfig


class Bench(NamedTuple):
    config: ModelConfig
    device: torch.device
    dtype: torch.dtype

    def noise(self, *shape: int) -> Tensor:
        return torch.empty(shape, device=self.device, dtype=self.dtype).normal_(std=0.02)

    def median_ms(self, run: Callable[[], object]) -> float:
        times = []
        for _ in range(11):
            began = time.perf_counter()
            run()
            if self.device.type == "cuda":
                torch.cuda.synchronize(self.device)
            times.append((time.perf_counter() - began) * 1e3)
        return statistics.median(times[2:])


def rotate(qk: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = qk.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


class PlainModel:
    def __init__(self, bench: Bench) -> None:
        self.bench, config = bench, bench.config
        hidden = config.hidden_size
        shapes = [
            (config.qkv_size, hidden),
            (hidden, config.heads * config.head_dim),
            (2 * config.mlp_size, hidden),
            (hidden, config.mlp_size),
        ]
        self.layers = [[bench.noise(*shape) for shape in shapes] for _ in range(config.layers)]
        self.head = bench.noise(config.vocab_size, hidden)
        self.gain = 1 + bench.noise(hidden)
        self.rotate, self.swiglu = rotate, swiglu
        if bench.device.type == "cuda":
            self.rotate, self.swiglu = (torch.compile(f, dynamic=False) for f in (rotate, swiglu))

    def step_ms(self, sequences: int, new: int, length: int) -> float:
        bench, config = self.bench, self.bench.config
        x = bench.noise(sequences * new, config.hidden_size)
        cos, sin = bench.noise(2, new, 1, config.head_dim // 2)
        kv = bench.noise(config.layers, sequences, length, 2, config.kv_heads, config.head_dim)
        run = functools.partial(self.forward, x, cos, sin, kv)
        if bench.device.type != "cuda":
            return bench.median_ms(run)
        times = [self._graph_ms(run, SDPBackend.FLASH_ATTENTION)]
        if new in (1, length):  # in torch, cuDNN has no mask for a chunk after a context
            with contextlib.suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
                times.append(self._graph_ms(run, SDPBackend.CUDNN_ATTENTION))
        return min(times)

    def _graph_ms(self, run: Callable[[], Tensor], backend: SDPBackend) -> float:
        graph = torch.cuda.CUDAGraph()
        with sdpa_kernel(backend):
            run()
            with torch.cuda.graph(graph):
                run()
        return self.bench.median_ms(graph.replay)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, cache: Tensor) -> Tensor:
        x = x.clone()
        for (qkv, out, gate_up, down), kv in zip(self.layers, cache, strict=True):
            x.addmm_(self.attend(F.linear(self.norm(x), qkv), cos, sin, kv), out.t())
            x.addmm_(self.swiglu(*F.linear(self.norm(x), gate_up).chunk(2, dim=1)), down.t())
        last = x.view(cache.shape[1], -1, x.shape[1])[:, -1]
        return F.linear(self.norm(last), self.head).argmax(dim=1)

    def norm(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.gain.shape, self.gain)

    def attend(self, qkv: Tensor, cos: Tensor, sin: Tensor, kv: Tensor) -> Tensor:
        config, (sequences, length), new = self.bench.config, kv.shape[:2], len(cos)
        heads = qkv.view(sequences, new, -1, config.head_dim)
        qk = self.rotate(heads[:, :, : -config.kv_heads], cos, sin)
        kv[:, -new:, 0], kv[:, -new:, 1] = qk[:, :, config.heads :], heads[:, :, -config.kv_heads :]
        queries = qk[:, :, : config.heads].transpose(1, 2)
        keys, values = kv.permute(2, 0, 3, 1, 4)
        mask = causal_lower_right(new, length) if 1 < new < length else None
        out = F.scaled_dot_product_attention(
            queries, keys, values, mask, is_causal=1 < new == length, enable_gqa=True
        )
        return out.transpose(1, 2).reshape(sequences * new, -1)
