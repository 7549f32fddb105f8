"""The platform of an NVIDIA GPU: its streams, graphs and timers."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor

from worker_runtime.backend import LoadError
from worker_runtime.fast_paths import ON_GPU, parse_fast_paths
from worker_runtime.models.checkpoint.config import ModelShape
from worker_runtime.models.checkpoint.files import first_line
from worker_runtime.models.gpu.ops import GpuOps
from worker_runtime.models.gpu.runner import GRAPH_TOKENS, GpuRunner, pass_tokens
from worker_runtime.models.gpu.tuning import tune
from worker_runtime.models.native.transformer import Transformer
from worker_runtime.settings import ModelSettings

log = logging.getLogger(__name__)

_RUNTIME_BYTES = 1 << 30  # graphs, workspaces, compiled kernels, partial results and parcels
_TIMED_RUNS = 8


class CudaLane:
    """The whole GPU and its default stream, unless it is given a `stream` that has fewer `sms`."""

    def __init__(
        self, device: torch.device, stream: torch.cuda.Stream | None = None, sms: int | None = None
    ) -> None:
        self.device = device
        self.sms = sms or torch.cuda.get_device_properties(device).multi_processor_count
        self._stream = torch.cuda.default_stream(device) if stream is None else stream
        # The default stream cannot capture. A graph keeps the SMs of the stream that captured it.
        self._capturing = torch.cuda.Stream(device) if stream is None else stream  # type: ignore[no-untyped-call]
        self._pool = torch.cuda.graph_pool_handle()

    def enter(self) -> None:
        torch.cuda.set_device(self.device)  # Triton launches on the calling thread's device
        torch.cuda.set_stream(self._stream)

    def capture(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        graph = torch.cuda.CUDAGraph()
        out = self._record(graph, run, self._pool)

        def replay() -> Tensor:
            graph.replay()
            return out

        return replay

    def time_ms(self, run: Callable[[], Tensor], graphed: bool) -> float:
        if not graphed:
            return _fastest_ms(run)
        graph = torch.cuda.CUDAGraph()
        try:
            self._record(graph, run, None)  # a shared pool must not lose its last graph
            return _fastest_ms(graph.replay)
        finally:
            graph.reset()

    def _record(
        self,
        graph: torch.cuda.CUDAGraph,
        run: Callable[[], Tensor],
        pool: "torch.cuda._POOL_HANDLE | None",
    ) -> Tensor:
        torch.cuda.synchronize(self.device)
        # Not `torch.cuda.graph`, which leaves the thread on its stream when a capture fails.
        with torch.cuda.stream(self._capturing):
            run()  # Triton compiles, and cuBLAS loads kernels, neither of which a capture allows
            torch.cuda.synchronize(self.device)
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                return run()
            finally:
                graph.capture_end()


class GpuPlatform:
    def __init__(self, settings: ModelSettings, lane: CudaLane) -> None:
        self.device = lane.device
        self.fast_paths = parse_fast_paths(settings.fast_paths) & ON_GPU
        self._settings = settings
        self.lane = lane
        gpu = torch.cuda.get_device_properties(self.device)
        if gpu.major < 8:
            raise LoadError(
                f"{gpu.name} has compute capability {gpu.major}.{gpu.minor}, "
                "and Triton needs 8.0: use a newer GPU, or --device cpu"
            )
        torch.cuda.set_device(self.device)

    def pack(self, weight: Tensor) -> Tensor:
        return weight

    def working_bytes(self, config: ModelShape, dtype: torch.dtype) -> int:
        tokens = pass_tokens(self._settings) + GRAPH_TOKENS  # graphs keep activations of their own
        # Logits, with room for the copies that penalties and logprobs make.
        logit_bytes = self._settings.max_sequences * config.vocab_size * (2 * dtype.itemsize + 12)
        return tokens * config.activations_per_token * dtype.itemsize + logit_bytes + _RUNTIME_BYTES

    def runner(self, model: Transformer, cache: Tensor) -> GpuRunner:
        torch.cuda.synchronize(self.device)  # the weights were written on another stream
        self.lane.enter()
        ops = GpuOps.plain(model.config, cache.itemsize, self.lane.sms)
        try:
            if cache.itemsize == 2:  # the variants are all for the tensor cores
                ops = tune(ops, model, cache, self.lane, pass_tokens(self._settings))
                torch.cuda.empty_cache()
            log.info("kernels: %s", ops)
            return GpuRunner(model, cache, self._settings, ops, self.lane)
        except (torch.OutOfMemoryError, torch.AcceleratorError):
            raise
        except Exception as error:  # what Triton raises has no common base class
            raise LoadError(
                f"cannot build the GPU kernels ({first_line(error)}): "
                "check that Triton has a C compiler and Python's headers, or use --device cpu"
            ) from error


def _fastest_ms(run: Callable[[], object]) -> float:
    """The runs are queued one behind the other, so the GPU does not wait for their launches."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(_TIMED_RUNS + 1)]  # type: ignore[no-untyped-call]
    for mark in marks:
        run()
        mark.record()
    marks[-1].synchronize()
    return float(min(map(torch.cuda.Event.elapsed_time, marks, marks[1:])))
