"""What the step loop needs from a model. The toy model and the torch models both provide it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from baton.errors import StartupError
from baton.v1 import common_pb2, worker_pb2


class LoadError(StartupError):
    """The model cannot be loaded. The message is one line that says why and what to do."""


class Sampling(NamedTuple):
    """`top_k` of 0 and `top_p` of 1 keep every token. `seed` is any signed 64-bit number."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logprobs: int | None = None  # how many of the likeliest tokens to return
    min_p: float = 0.0
    logit_bias: Mapping[int, float] | None = None  # by token

    @property
    def penalizes(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


class Logprobs(NamedTuple):
    """Of the model's own distribution, before penalties, temperature and filters."""

    chosen: float
    top_token_ids: Sequence[int]
    top: Sequence[float]


class Sampled(NamedTuple):
    token_ids: list[int]  # one for each slice that has `sampling`
    logprobs: Sequence[Logprobs] = ()  # one for each of those that asks


# Waits for the tokens that grammars allow, as a bit for each token from the lowest. They are by
# index in `Sampled.token_ids`, and a slice that is left out may have any token.
Masks = Callable[[], Mapping[int, bytes]]


class Encoded(NamedTuple):
    """An encoder's output, which stands in for the tokens from `start` to `end`."""

    start: int
    end: int
    features: Any


class Slice(NamedTuple):
    """The new tokens of one sequence in a step: a chunk of a prompt, or one token to decode.

    KV for the positions before `start` is already in `blocks`, from an earlier step. Two slices
    of a step may write the same values to the same shared block.
    """

    token_ids: Sequence[int]
    start: int
    blocks: Sequence[int]
    sampling: Sampling | None  # None for a chunk that stops short of the prompt's end
    encoded: Sequence[Encoded] = ()
    # All of the sequence's known tokens, and how many are the prompt. Penalties need them.
    history: Sequence[int] = ()
    prompt_tokens: int = 0
    # For a decode whose token is not known yet: its index in the `Sampled.token_ids` of the step
    # launched just before. `token_ids` is then a placeholder. Never with penalties.
    fed_from: int | None = None


class Extent(NamedTuple):
    """Where some memory lies, for a transport that reads and writes it directly."""

    address: int
    size_bytes: int
    gpu: int | None  # None: host memory


# Blocks that lie side by side in host memory: a row of bytes for each, laid out as in a buffer.
HostBlocks = NDArray[np.uint8]


class Pinner(Protocol):
    """Lets a device copy to and from host memory by itself."""

    def pin(self, memory: HostBlocks) -> None:
        """Raises OSError if it cannot."""

    def unpin(self, memory: HostBlocks) -> None: ...


class KvPool(Protocol):
    """The memory behind the blocks. It knows nothing of who owns them.

    A *buffer* is a private copy of some blocks, an array whose first index is the block. Any method
    may be called on any thread while a step runs. A copy is complete when its method returns.
    """

    @property
    def blocks(self) -> int: ...

    @property
    def block_bytes(self) -> int: ...

    @property
    def planes(self) -> int:
        """The pool is this many arrays, each with a part of every block. A buffer joins those."""

    @property
    def pinner(self) -> Pinner | None:
        """None: the pool is in host memory itself."""

    def gather(self, blocks: Sequence[int]) -> Any:
        """Copies blocks into a buffer."""

    def scatter(self, buffer: Any, blocks: Sequence[int | None]) -> None:
        """Writes a buffer, on the device or the host, to `blocks`. None skips that block."""

    def new_buffer(self, blocks: int, on_host: bool) -> Any:
        """One with any content."""

    def copy(self, buffer: Any) -> Any: ...

    def to_host(self, buffer: Any) -> Any:
        """The same buffer, taking no device memory."""

    def to_device(self, buffer: Any) -> Any:
        """The same buffer, where it is quickest to scatter."""

    def from_host(self, parts: Sequence[HostBlocks]) -> Any:
        """Copies the parts, one after the other, into a buffer on the device."""

    def into_host(self, buffer: Any, parts: Sequence[HostBlocks]) -> None:
        """Copies a buffer, on the device or the host, into parts that have as many blocks."""

    def bytes_of(self, buffer: Any) -> memoryview:
        """The memory of a buffer on the host, to read or to write."""

    def extent(self, buffer: Any = None) -> Extent:
        """Of a buffer, or else of the pool."""

    def share(self) -> Mapping[str, Any] | None:
        """JSON data with which another process on this machine can `attach`, if any can."""

    def attach(self, shared: Mapping[str, Any]) -> "PeerPool":
        """Maps another process's pool of the same layout. Raises OSError if it cannot."""

    def close(self) -> None: ...


class PeerPool(Protocol):
    """Another process's pool, mapped for reading."""

    def gather(self, blocks: Sequence[int]) -> Any:
        """Copies blocks into a buffer that the local pool can `scatter`."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class ModelCard:
    weights: str  # fingerprint of the weights and their number type
    context_tokens: int
    vocab_size: int
    eos_token_ids: tuple[int, ...]
    tokenizer: worker_pb2.Tokenizer | None
    sampling_defaults: common_pb2.SamplingDefaults | None = None


class Backend(Protocol):
    @property
    def card(self) -> ModelCard: ...

    @property
    def kv(self) -> KvPool: ...

    @property
    def overlaps(self) -> bool:
        """Whether a step runs by itself once launched, so that the next can be launched early."""

    def launch(self, slices: Sequence[Slice], masks: Masks | None = None) -> Callable[[], Sampled]:
        """Starts one forward pass, and returns a function that waits for its result.

        Steps run in the order launched, and at most two are under way. The slices, and the lists
        in them, are not read after this returns. Decodes come first. A token depends on the
        sequence, the sampling and the position, never on the rest of the batch. Running a step
        again does no harm.

        Each function is called once, in the same order. If the backend `overlaps`, that is on
        another thread, while this one launches the next step. When it returns, the step's KV is
        written, also for a reader on another stream.

        With `masks`, that function calls them and then samples, so the slices are read until then.
        The next `launch` may wait for that.
        """


@runtime_checkable
class Encoder(Protocol):
    """What a backend also provides if its model takes encoder spans."""

    def encode(self, data: bytes) -> Any:
        """The `features` of one span."""
