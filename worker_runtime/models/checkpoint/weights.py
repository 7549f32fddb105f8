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

_UNQUANTIZED = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


class Weights(Protocol):
    def read(self, name: str, *shape: int) -> Tensor:
        """The tensor of that Hugging Face name, on the model's device and in its number type."""

    def __contains__(self, name: str) -> bool: ...

    def differ(self, first: str, second: str) -> bool:
        """Whether both are stored, with different values."""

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

    def __contains__(self, name: str) -> bool:
        return self._stored_name(name) is not None

    def read(self, name: str, *shape: int) -> Tensor:
        tensor = self._mapped(name)
        if tensor.shape != shape:
            raise wrong_shape(name, tensor.shape, shape)
        _refuse_quantized(name, tensor)
        self._add_to_digest(tensor)
        # A copy, so that the model does not change or fault if the mapped file is replaced.
        return tensor.to(self._device, self._dtype, copy=True)

    def read_all(self) -> dict[str, Tensor]:
        """Every tensor as it is stored, and still mapped from its file."""
        tensors = {name: self._mapped(name) for name in sorted(self._files)}
        for name, tensor in tensors.items():
            if name.endswith("weight"):  # a stored mask or index may be of any type
                _refuse_quantized(name, tensor)
            self._hash.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
            self._add_to_digest(tensor)
        return tensors

    def differ(self, first: str, second: str) -> bool:
        both = first in self and second in self
        return both and not self._mapped(first).equal(self._mapped(second))

    def digest(self) -> str:
        return self._hash.hexdigest()

    def _stored_name(self, name: str) -> str | None:
        """As in transformers, it may have the base model's prefix once less or once more."""
        spellings = (name, name.removeprefix("model."), f"model.{name}")
        return next((stored for stored in spellings if stored in self._files), None)

    def _mapped(self, name: str) -> Tensor:
        if (stored := self._stored_name(name)) is None:
            raise not_stored(name)
        tensor: Tensor = self._files[stored].get_tensor(stored)
        return tensor

    def _add_to_digest(self, tensor: Tensor) -> None:
        # Every byte counts, since a fine-tune may change few. XXH3 is faster than the disk.
        self._hash.update(tensor.flatten().view(torch.uint8).numpy().data)


def not_stored(name: str) -> LoadError:
    return LoadError(f"the checkpoint lacks {name}: its weights do not match config.json")


def wrong_shape(name: str, stored: Sequence[int], expected: Sequence[int]) -> LoadError:
    return LoadError(f"{name} has shape {tuple(stored)}, but config.json says {tuple(expected)}")


def _refuse_quantized(name: str, tensor: Tensor) -> None:
    if tensor.dtype not in _UNQUANTIZED:
        raise LoadError(
            f"{name} is {tensor.dtype}, and quantization is not supported: "
            "use a float32, float16 or bfloat16 checkpoint"
        )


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
        elif shape:
            table = table * (3 / shape[-1]) ** 0.5  # a product keeps its input's variance
        elements = torch.Size(shape).numel()
        repeats = -(-elements // self._PERIOD)
        return table.to(self._dtype).repeat(repeats)[:elements].view(shape).clone()

    def __contains__(self, name: str) -> bool:
        return True

    def differ(self, first: str, second: str) -> bool:
        return False

    def digest(self) -> str:
        return "random"
