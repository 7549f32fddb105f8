"""A stream and the SMs that serve it, with its graphs and timers."""

import contextlib
import ctypes
import functools
import gc
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

_TIMED_RUNS = 8


class CudaLane:
    """The whole GPU and its default stream, unless it is given a `stream` that has fewer `sms`."""

    def __init__(
        self,
        device: torch.device,
        stream: torch.cuda.Stream | None = None,
        sms: int | None = None,
        tells_cublas: bool = False,
    ) -> None:
        self.device = device
        self.sms = sms or torch.cuda.get_device_properties(device).multi_processor_count
        self._stream = torch.cuda.default_stream(device) if stream is None else stream
        # The default stream cannot capture. A graph keeps the SMs of the stream that captured it.
        self._capturing = torch.cuda.Stream(device) if stream is None else stream  # type: ignore[no-untyped-call]
        self._pool = torch.cuda.graph_pool_handle()
        self._tells_cublas = tells_cublas

    def telling_cublas(self) -> "CudaLane":
        """The same lane, in which cuBLAS plans for its SMs and not for all of the GPU's."""
        return CudaLane(self.device, self._stream, self.sms, tells_cublas=True)

    def enter(self) -> None:
        torch.cuda.set_device(self.device)  # Triton launches on the calling thread's device
        torch.cuda.set_stream(self._stream)
        if self._tells_cublas:
            _set_cublas_sms(self.sms)

    @contextlib.contextmanager
    def visiting(self) -> Iterator[None]:
        """Enters it for a while, after all that other streams have been given so far."""
        torch.cuda.synchronize(self.device)
        with torch.cuda.stream(self._stream):
            self.enter()
            try:
                yield
            finally:
                if self._tells_cublas:
                    _set_cublas_sms(0)
        torch.cuda.synchronize(self.device)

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
            # A pool of its own, since a shared one must not lose its last graph.
            self._record(graph, run, torch.cuda.graph_pool_handle())
            return _fastest_ms(graph.replay)
        finally:
            graph.reset()

    def _record(
        self,
        graph: torch.cuda.CUDAGraph,
        run: Callable[[], Tensor],
        pool: "torch.cuda._POOL_HANDLE",
    ) -> Tensor:
        torch.cuda.synchronize(self.device)
        # Not `torch.cuda.graph`, which leaves the thread on its stream when a capture fails.
        with torch.cuda.stream(self._capturing), _without_collections():
            run()  # Triton compiles, and cuBLAS loads kernels, neither of which a capture allows
            torch.cuda.synchronize(self.device)
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                out = run()
                graph.capture_end()
            except Exception:
                with contextlib.suppress(RuntimeError):
                    if torch.cuda.is_current_stream_capturing():
                        graph.capture_end()
                # torch skips this when a capture fails, and could then never free memory again.
                with contextlib.suppress(RuntimeError):
                    torch._C._cuda_endAllocateToPool(self.device.index, pool)
                raise
        return out


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """A collection may free an old graph or pinned memory, and either call ends a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _fastest_ms(run: Callable[[], object]) -> float:
    """The runs are queued one behind the other, so the GPU does not wait for their launches."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(_TIMED_RUNS + 1)]  # type: ignore[no-untyped-call]
    for mark in marks:
        run()
        mark.record()
    marks[-1].synchronize()
    return float(min(map(torch.cuda.Event.elapsed_time, marks, marks[1:])))


def _set_cublas_sms(sms: int) -> None:
    """For the calling thread, since torch gives each a handle of its own. 0 means all."""
    handle = ctypes.c_void_p(torch.cuda.current_blas_handle())  # type: ignore[no-untyped-call]
    if status := _cublas().cublasSetSmCountTarget(handle, sms):
        raise RuntimeError(f"cublasSetSmCountTarget gave status {status}")


@functools.cache
def _cublas() -> ctypes.CDLL:
    """The name finds the copy that torch has loaded."""
    return ctypes.CDLL(f"libcublas.so.{str(torch.version.cuda).split('.')[0]}")
