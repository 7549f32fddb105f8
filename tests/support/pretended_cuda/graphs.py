"""CUDA graphs. A capture runs nothing, and a replay runs no Python of the product's.

A replay reads and writes the memory that was captured, and does not keep its inputs alive. It
overwrites what the last graph of the same pool left. A wait for the device ends a capture, and as
in torch, the default generator and the allocator are then left as if it were still going on.
"""

import gc
import itertools
import weakref

import torch
from torch.utils._pytree import tree_map

from tests.support.pretended_cuda import faults, memory, streams

unended_pools = set()  # of the captures that are under way, or that failed
generator_is_capturing = False
replays = []  # for each, the SMs of the stream that captured it
_pools, _last_replayed = itertools.count(1), weakref.WeakValueDictionary()


def graph_pool_handle():
    return 0, next(_pools)


def end_allocating(index, pool):
    if pool not in unended_pools:
        raise RuntimeError("endAllocatePool: not currently recording to mempool_id")
    unended_pools.remove(pool)


class Address:
    def __init__(self, tensor):
        self._storage = weakref.ref(tensor.untyped_storage())
        self._dtype = tensor.dtype
        self._view = (tensor.storage_offset(), tensor.shape, tensor.stride())

    def tensor(self):
        if (storage := self._storage()) is None:
            raise AssertionError("a graph uses memory that was freed after its capture")
        return torch.empty(0, dtype=self._dtype).set_(storage, *self._view)


class CUDAGraph:
    def __init__(self):
        self.invalid, self._ready = False, False
        self._work, self._own = [], []

    def capture_begin(self, pool=None, capture_error_mode="global"):
        global generator_is_capturing
        self._stream, self._pool = streams.current_stream(), pool or graph_pool_handle()
        if self._stream is streams.default_stream():
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        if self._pool in unended_pools:
            raise RuntimeError("beginAllocateToPool: already recording to mempool_id")
        assert not gc.isenabled(), "a collection may free a graph, which ends a capture"
        assert not torch.is_inference_mode_enabled(), "torch could not capture outside it again"
        unended_pools.add(self._pool)
        streams.thread.capture, generator_is_capturing = self, True

    def record(self, run, arguments, results=()):
        """`run(*arguments)` is to give `results` again, which until then hold nothing."""
        assert streams.current_stream() is self._stream, "this work escapes the capture"
        kept = tree_map(lambda x: Address(x) if isinstance(x, torch.Tensor) else x, arguments)
        self._work.append((run, kept, results))
        self._own += results

    def capture_end(self):
        global generator_is_capturing
        streams.thread.capture = None
        if faults.meet("capture") or self.invalid:
            raise faults.cuda_error("operation failed due to a previous error during capture")
        unended_pools.remove(self._pool)
        self._ready, generator_is_capturing = True, False
        self._spoil()

    def replay(self):
        if not self._ready:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        streams.forbid_in_capture()
        streams.current_stream().enqueue()
        replays.append(self._stream.sms)
        if last := _last_replayed.get(self._pool):
            last._spoil()
        _last_replayed[self._pool] = self
        work = self._work[: len(self._work) // 2] if faults.meet("replay") else self._work
        with streams.lock, torch._C.DisableTorchFunction(), torch.inference_mode():
            for run, kept, results in work:
                again = run(*tree_map(lambda x: x.tensor() if isinstance(x, Address) else x, kept))
                for result, values in zip(results, again or (), strict=False):
                    result.copy_(values)

    def reset(self):
        self.__init__()

    def _spoil(self):
        with torch._C.DisableTorchFunction():
            for tensor in self._own:
                memory.spoil(tensor)
