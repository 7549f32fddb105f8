"""What NVIDIA's driver says of itself, asked without torch."""

import ctypes
from typing import NamedTuple

_NO_DEVICE = 100


class Driver(NamedTuple):
    cuda: tuple[int, int]  # the newest version that it runs
    gpus: int  # after CUDA_VISIBLE_DEVICES and MIG
    error: int  # from starting it, as a CUresult

    def __str__(self) -> str:
        return f"CUDA {self.cuda[0]}.{self.cuda[1]}"


def find_driver() -> Driver | None:
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version, count = ctypes.c_int(), ctypes.c_int()
    library.cuDriverGetVersion(ctypes.byref(version))
    error = library.cuInit(0) or library.cuDeviceGetCount(ctypes.byref(count))
    cuda = (version.value // 1000, version.value % 1000 // 10)
    return Driver(cuda, count.value, 0 if error == _NO_DEVICE else error)
