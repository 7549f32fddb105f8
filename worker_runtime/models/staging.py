"""A step's copies to and from the device, none of which waits for it."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_BUFFER_BYTES = 4 << 20  # a step that needs more takes the rest from torch's pinned allocator
_ALIGNMENT = 64


class Staging:
    """Pinned memory that belongs to one step, from `begin` until its results have been read."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._done = torch.cuda.Event() if device.type == "cuda" else None  # type: ignore[no-untyped-call]
        self._buffer = self._allocate(_BUFFER_BYTES)
        self._used_bytes = 0

    def begin(self) -> None:
        self.wait()  # at once, unless the last step to use this was abandoned
        self._used_bytes = 0

    def upload(self, values: NDArray[Any], into: Tensor | None = None) -> Tensor:
        """The values on the device, at the start of `into` if that is given."""
        source = torch.from_numpy(values)
        staged = self._take(source)
        np.copyto(staged.numpy(), values)
        if into is None:
            return staged.to(self._device, non_blocking=True)
        return into[: len(values)].copy_(staged, non_blocking=True)

    def download(self, values: Tensor) -> Tensor:
        """A copy on the host, to be read after `wait`."""
        return self._take(values).copy_(values, non_blocking=True)

    def end(self) -> None:
        """Marks the end of the step on the calling thread's stream."""
        if self._done is not None:
            self._done.record(torch.cuda.current_stream(self._device))

    def wait(self) -> None:
        """Returns once the device has reached that mark. Any thread may call it."""
        if self._done is not None:
            torch.cuda.set_device(self._device)  # or a new thread would make a context on GPU 0
            self._done.synchronize()

    def _take(self, like: Tensor) -> Tensor:
        memory = self._buffer[self._used_bytes : self._used_bytes + like.nbytes]
        self._used_bytes += like.nbytes + -like.nbytes % _ALIGNMENT
        if len(memory) < like.nbytes:
            memory = self._allocate(like.nbytes)
        return memory.view(like.dtype).view(like.shape)

    def _allocate(self, size_bytes: int) -> Tensor:
        return torch.empty(size_bytes, dtype=torch.uint8, pin_memory=self._done is not None)
