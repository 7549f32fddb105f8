"""Where weights come from: safetensors files, or a seeded generator."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import safetensors
import torch
import xxhash
from torch import Tensor

from worker_runtime.backend import LoadError
from worker_runtime.models.checkpoint.files import first_line


class Weights(Protocol):
    def read(self, name: str, *shape: int) -> Tensor:
        """The tensor of that Hugging Face name, on the model's device and in its number type."""

    def digest(self) -> str:
        """A hash of all that has been read."""


class StoredWeights:
    def __init__(self, files: Sequence[Path], device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self._hash = xxhash.xxh3_128()
        self._files: dict[str, Any] = {}
        for path in files:
            try:
                file: Any = safetensors.safe_open(path, framework="pt")
            except (safetensors.SafetensorError, OSError) as error:
                raise LoadError(
                    f"{path} is not a whole safetensors file ({first_line(error)}): "
                    "download or copy it again"
                ) from error
            self._files.update(dict.fromkeys(file.keys(), file))

    def read(self, name: str, *shape: int) -> Tensor:
        if name not in self._files:
            raise LoadError(f"the checkpoint lacks {name}: its weights do not match config.json")
        tensor: Tensor = self._files[name].get_tensor(name)
        if tensor.shape != shape:
            raise LoadError(f"{name} has shape {tuple(tensor.shape)}, but config.json says {shape}")
        if tensor.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise LoadError(
                f"{name} is {tensor.dtype}, and quantization is not supported: "
                "use a float32, float16 or bfloat16 checkpoint"
            )
        # Every byte counts, since a fine-tune may change few. XXH3 is faster than the disk.
        self._hash.update(tensor.view(torch.uint8).numpy().data)
        # A copy, so that the model does not change or fault if the mapped file is replaced.
        return tensor.to(self._device, self._dtype, copy=True)

    def digest(self) -> str:
        return self._hash.hexdigest()


class RandomWeights:
    """Each tensor repeats one table of random numbers, from an offset that its name picks.

    Drawing billions of numbers takes a minute on a CPU, and a GPU's generator gives other numbers
    on another kind of GPU. A prime period keeps the rows of a matrix distinct.
    """

    _PERIOD = 1_048_573

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        table = np.random.RandomState(0).uniform(-1, 1, self._PERIOD).astype(np.float32)
        self._table = torch.from_numpy(table).to(device)
        self._dtype = dtype

    def read(self, name: str, *shape: int) -> Tensor:
        table = self._table.roll(xxhash.xxh3_64_intdigest(name.encode()) % self._PERIOD)
        if name.endswith("norm.weight"):
            table = torch.ones_like(table)
        else:
            table = table * (3 / shape[-1]) ** 0.5  # a product keeps its input's variance
        elements = torch.Size(shape).numel()
        repeats = -(-elements // self._PERIOD)
        return table.to(self._dtype).repeat(repeats)[:elements].view(shape).clone()

    def digest(self) -> str:
        return "random"
