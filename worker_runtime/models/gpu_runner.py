"""Runs a forward pass with the Triton kernels, and replays decode steps from CUDA graphs.

`GpuRunner` is given its way to capture a graph, so Triton's interpreter can run it on a CPU.
"""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from worker_runtime.backend import LoadError, Sampling, Slice
from worker_runtime.kernels import activation, attention, norm, sampling
from worker_runtime.kernels.rope import rotate_and_store
from worker_runtime.models import rope, sampler
from worker_runtime.models.batch import Batch, Ints
from worker_runtime.models.checkpoint import first_line
from worker_runtime.models.config import ModelConfig
from worker_runtime.models.gpu_plan import Plan, make_plan, pack, pad_plan, unpack
from worker_runtime.models.transformer import Linear, Transformer
from worker_runtime.settings import ModelSettings

# Records a function whose inputs stay at fixed addresses, and returns one that repeats it.
Capture = Callable[[Callable[[], Tensor]], Callable[[], Tensor]]

_MAX_PASS_TOKENS = 16384
_GRAPH_ROWS = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, 513, 32))
_GRAPH_PLAN_INTS = 1 << 21  # a step with more blocks than this is far too long to need a graph
_PROGRAMS_PER_SM = 8
_RUNTIME_BYTES = 768 << 20  # graphs, cuBLAS workspaces, compiled kernels and parcels


class TritonOps:
    add_norm = staticmethod(norm.add_norm)
    swiglu = staticmethod(activation.swiglu)

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        return lambda x: F.linear(x, weight, bias)


class GpuPlatform:
    ops = TritonOps()

    def __init__(self, settings: ModelSettings, device: torch.device) -> None:
        self.device = device
        self._settings = settings
        self._gpu = torch.cuda.get_device_properties(device)
        if self._gpu.major < 8:
            raise LoadError(
                f"{self._gpu.name} has compute capability {self._gpu.major}.{self._gpu.minor}, "
                "and Triton needs 8.0: use a newer GPU, or --device cpu"
            )
        torch.cuda.set_device(device)

    def working_bytes(self, config: ModelConfig, dtype: torch.dtype) -> int:
        rows = self._settings.max_sequences
        # Graphs keep activations of their own.
        tokens = pass_tokens(self._settings) + min(rows, _GRAPH_ROWS[-1])
        elements = tokens * config.activations_per_token + rows * config.vocab_size
        sort_bytes = min(rows, sampler.SORTED_ROWS) * config.vocab_size * 48  # indices and scratch
        return elements * dtype.itemsize + sort_bytes + _RUNTIME_BYTES

    def runner(self, model: Transformer, cache: Tensor) -> "GpuRunner":
        capture = functools.partial(_capture_graph, torch.cuda.graph_pool_handle())
        programs = self._gpu.multi_processor_count * _PROGRAMS_PER_SM
        try:
            return GpuRunner(model, cache, self._settings, programs, capture)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # what Triton raises has no common base class
            raise LoadError(
                f"cannot build the GPU kernels ({first_line(error)}): "
                "check that Triton has a C compiler and Python's headers, or use --device cpu"
            ) from error


class GpuRunner:
    pick = staticmethod(sampling.pick)

    def __init__(
        self,
        model: Transformer,
        cache: Tensor,
        settings: ModelSettings,
        programs: int,
        capture: Capture,
    ) -> None:
        """`programs` is how many it takes to keep the device busy."""
        self.pass_tokens = pass_tokens(settings)
        self._model = model
        self._cache = cache.unbind()
        self._device = cache.device
        self._block_tokens = settings.block_tokens
        self._spare_parts = max(1, programs // model.config.kv_heads)
        self._graph_input = cache.new_zeros(_GRAPH_PLAN_INTS, dtype=torch.int32)
        self._graphs: dict[int, Callable[[], Tensor]] = {}
        self._warm_up()
        # Largest first, so that the others fit in the memory that it leaves in their shared pool.
        for rows in reversed(graph_rows(settings.max_sequences)):
            self._graphs[rows] = self._capture(rows, capture)

    def forward(self, batch: Batch) -> Tensor:
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)  # Triton launches on the calling thread's device
        plan, rows = self._plan(batch), len(batch.token_ids)
        bucket = min((size for size in self._graphs if size >= rows), default=None)
        if bucket is not None and len(batch.sampled_rows) == rows:  # all are decodes
            packed = self._pack(pad_plan(plan, bucket, self._spare_parts))
            if len(packed) <= len(self._graph_input):
                self._graph_input[: len(packed)].copy_(packed, non_blocking=True)
                return self._graphs[bucket]()[:rows]
        on_device = unpack(self._pack(plan).to(self._device, non_blocking=True), plan)
        return self._run(on_device, on_device.sampled_rows)

    def wait(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()

    def _plan(self, batch: Batch) -> Plan[Ints]:
        config = self._model.config
        tile_queries = attention.tile_queries(self._cache[0])
        return make_plan(batch, config.heads // config.kv_heads, tile_queries, self._spare_parts)

    def _pack(self, plan: Plan[Ints]) -> Tensor:
        return pack(plan, pinned=self._device.type == "cuda")

    def _run(self, plan: Plan[Tensor], sampled_rows: Tensor | None) -> Tensor:
        eps = self._model.config.norm_eps
        cos, sin = rope.rotation(self._model.frequencies, plan.positions)

        def attend(layer: int, qkv: Tensor, qk_norm: Tensor | None) -> Tensor:
            cache = self._cache[layer]
            queries = rotate_and_store(qkv, qk_norm, eps, cos, sin, plan.slots, cache)
            out = torch.empty_like(queries)
            paged = (queries, cache, plan.tables, plan.table_starts)
            if len(plan.parts):
                attention.decode_attention(*paged, plan.parts, plan.part_bounds, out)
            if len(plan.tiles):
                attention.prefill_attention(*paged, plan.positions, plan.tiles, out)
            return out.flatten(1)

        return self._model.forward(plan.token_ids, attend, sampled_rows)

    def _warm_up(self) -> None:
        """Compiles every kernel, and runs the largest pass so that a lack of memory shows now."""
        samplings = [Sampling(1.0, top_k=2), Sampling(1.0, top_p=0.5)]
        chunk = [0] * max(2, self.pass_tokens - 1)
        slices = [Slice([0], 0, [0], samplings[0]), Slice(chunk, 0, chunk, samplings[1])]
        logits = self._model.head(self.forward(Batch.of(slices, self._block_tokens)))
        sampler.sample(logits, samplings, [0, 0], self.pick)

    def _capture(self, rows: int, capture: Capture) -> Callable[[], Tensor]:
        one = Batch.of([Slice([0], 0, [0], Sampling())], self._block_tokens)
        plan = pad_plan(self._plan(one), rows, self._spare_parts)
        packed = self._pack(plan)
        self._graph_input[: len(packed)].copy_(packed)
        return capture(functools.partial(self._run, unpack(self._graph_input, plan), None))


def pass_tokens(settings: ModelSettings) -> int:
    return min(settings.batch_tokens + settings.max_sequences, _MAX_PASS_TOKENS)


def graph_rows(max_sequences: int) -> list[int]:
    return sorted({min(rows, max_sequences) for rows in _GRAPH_ROWS})


def _capture_graph(
    pool: "torch.cuda._POOL_HANDLE", run: Callable[[], Tensor]
) -> Callable[[], Tensor]:
    run()  # cuBLAS chooses and loads its kernels for a new shape, which it cannot do in a capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
        out = run()

    def replay() -> Tensor:
        graph.replay()
        return out

    return replay
