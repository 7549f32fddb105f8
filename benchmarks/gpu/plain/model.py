"""The plain baseline: torch's fused operations, Triton and CUDA graphs, with no tuning.

It has no host work and no paging, and each step gets the fastest kind of attention that it can
have. So it is a little stronger than a plain engine could be.
"""

import contextlib
import functools
import gc
import statistics
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

from benchmarks.gpu.floor import Shape, Step

# From the queries, as (sequences, new, heads, head_dim), and the KV, as (sequences, length, 2,
# kv_heads, head_dim), to a result in the queries' shape.
Attention = Callable[[Tensor, Tensor], Tensor]

_WARM_UPS = 2


class Bench(NamedTuple):
    shape: Shape
    device: torch.device
    dtype: torch.dtype
    shrink: int

    @property
    def repeats(self) -> int:
        return -(-11 // self.shrink)

    def noise(self, *shape: int) -> Tensor:
        return torch.empty(shape, device=self.device, dtype=self.dtype).normal_(std=0.02)

    def median_ms(self, run: Callable[[], object]) -> float:
        times_ms = []
        for _ in range(_WARM_UPS + self.repeats):
            began_s = time.perf_counter()
            run()
            if self.device.type == "cuda":
                torch.cuda.synchronize(self.device)
            times_ms.append((time.perf_counter() - began_s) * 1e3)
        return statistics.median(times_ms[_WARM_UPS:])


def rotate(qk: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = qk.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=1)
    return F.silu(gate) * up


def torch_attention(queries: Tensor, kv: Tensor, backend: SDPBackend | None = None) -> Tensor:
    new, length = queries.shape[1], kv.shape[1]
    keys, values = kv.permute(2, 0, 3, 1, 4)
    mask = causal_lower_right(new, length) if 1 < new < length else None
    queries, causal = queries.transpose(1, 2), 1 < new == length
    with contextlib.nullcontext() if backend is None else sdpa_kernel(backend):
        out = F.scaled_dot_product_attention(
            queries, keys, values, mask, is_causal=causal, enable_gqa=True
        )
    return out.transpose(1, 2)


def gpu_attentions(step: Step) -> Iterator[tuple[str, Attention]]:
    yield "flash", functools.partial(torch_attention, backend=SDPBackend.FLASH_ATTENTION)
    if step.new in (1, step.length):  # in torch, cuDNN has no mask for a chunk after a context
        yield "cuDNN", functools.partial(torch_attention, backend=SDPBackend.CUDNN_ATTENTION)
    if step.new == 1:
        from benchmarks.gpu.plain.attention import decode_attention

        yield "Triton", decode_attention


class PlainModel:
    def __init__(self, bench: Bench) -> None:
        self.bench, shape = bench, bench.shape
        sizes = shape.layer_weights()
        self.layers = [[bench.noise(*size) for size in sizes] for _ in range(shape.layers)]
        self.head = bench.noise(shape.vocab, shape.hidden)
        self.gain = 1 + bench.noise(shape.hidden)
        self.rotate, self.swiglu = rotate, swiglu
        if bench.device.type == "cuda":
            self.rotate, self.swiglu = (torch.compile(f, dynamic=False) for f in (rotate, swiglu))

    def step_ms(self, step: Step) -> float:
        bench, shape, (sequences, new, length) = self.bench, self.bench.shape, step
        x = bench.noise(sequences * new, shape.hidden)
        cos, sin = bench.noise(2, new, 1, shape.head_dim // 2)
        kv = bench.noise(shape.layers, sequences, length, 2, shape.kv_heads, shape.head_dim)
        forward = functools.partial(self.forward, x, cos, sin, kv)
        if bench.device.type != "cuda":
            return bench.median_ms(functools.partial(forward, torch_attention))
        times_ms = []
        for name, attention in gpu_attentions(step):
            run = functools.partial(forward, attention)
            try:
                run()
            except Exception as error:  # not every GPU has each kind
                print(f"{step}, with {name} attention: {error}")
                continue
            times_ms.append(self._graph_ms(run))
            print(f"{step}, with {name} attention: {times_ms[-1]:.2f} ms")
        return min(times_ms)

    def _graph_ms(self, run: Callable[[], Tensor]) -> float:
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            run()  # cuBLAS and cuDNN set up their workspaces for each stream
            torch.cuda.synchronize()
            gc.disable()  # a collection may free an earlier graph, which would end this capture
            graph.capture_begin()
            try:
                run()
            finally:
                graph.capture_end()
                gc.enable()
            return self.bench.median_ms(graph.replay)

    def forward(
        self, x: Tensor, cos: Tensor, sin: Tensor, cache: Tensor, attention: Attention
    ) -> Tensor:
        shape, sequences, new = self.bench.shape, cache.shape[1], len(cos)
        x = x.clone()
        for (qkv, out, gate_up, down), kv in zip(self.layers, cache, strict=True):
            heads = F.linear(self.norm(x), qkv).view(sequences, new, -1, shape.head_dim)
            qk = self.rotate(heads[:, :, : -shape.kv_heads], cos, sin)
            kv[:, -new:, 0] = qk[:, :, shape.heads :]
            kv[:, -new:, 1] = heads[:, :, -shape.kv_heads :]
            x.addmm_(attention(qk[:, :, : shape.heads], kv).reshape(len(x), -1), out.t())
            x.addmm_(self.swiglu(F.linear(self.norm(x), gate_up)), down.t())
        last = x.view(sequences, new, -1)[:, -1]
        return F.linear(self.norm(last), self.head).argmax(dim=1)

    def norm(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.gain.shape, self.gain)
