"""Pins memory that is already mapped. torch's own pinned memory cannot be shared with a peer."""

import torch

from worker_runtime.backend import HostBlocks

_PORTABLE = 1  # pinned for every context, a green one too


class CudaPinner:
    """CUDA blames a failure on its thread's next kernel, so use it on one that launches none."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def pin(self, memory: HostBlocks) -> None:
        torch.cuda.set_device(self._device)  # or a new thread would make a context on GPU 0
        runtime = torch.cuda.cudart()  # type: ignore[no-untyped-call]
        if error := int(runtime.cudaHostRegister(memory.ctypes.data, memory.nbytes, _PORTABLE)):
            raise OSError(f"CUDA error {error}")

    def unpin(self, memory: HostBlocks) -> None:
        torch.cuda.cudart().cudaHostUnregister(memory.ctypes.data)  # type: ignore[no-untyped-call]
