"""The `Backend` of a real model: forward passes, then sampling."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from worker_runtime.backend import Logprobs, Masks, ModelCard, Sampled, Slice
from worker_runtime.fast_paths import FastPath, FastPaths
from worker_runtime.models.batch import Batch, passes
from worker_runtime.models.checkpoint.config import ModelShape
from worker_runtime.models.kv_pool import PagedKvPool
from worker_runtime.models.native.transformer import Transformer
from worker_runtime.models.sampling.filters import add_biases, apply_masks, apply_min_p
from worker_runtime.models.sampling.logprobs import start_logprobs
from worker_runtime.models.sampling.penalties import penalize
from worker_runtime.models.sampling.sampler import sample
from worker_runtime.models.staging import Staging

T = TypeVar("T")

_Pass = tuple[list[Slice], Tensor]  # the slices of a forward pass that sample, and their logits


class Runner(Protocol):
    """Runs one model over one pool."""

    pass_tokens: int
    overlaps: bool

    def enter(self) -> None:
        """Points the calling thread at the runner's device and stream."""

    def forward(self, batch: Batch, staging: Staging, previous: Tensor) -> Tensor:
        """Writes the batch's KV, and returns the logits of its sampled rows.

        `previous` has the tokens that the step before sampled, for `Batch.feed`.
        """

    def pick(
        self, logits: Tensor, temperatures: Tensor, top_ks: Tensor, top_ps: Tensor, keys: Tensor
    ) -> Tensor:
        """See `sampler.Pick`."""


class Stream(Protocol):
    """A stream, and the SMs that serve it."""

    @property
    def sms(self) -> int: ...

    def enter(self) -> None:
        """Makes it the calling thread's."""


class Platform(Protocol):
    """All that differs between a CPU and a GPU."""

    @property
    def device(self) -> torch.device: ...

    @property
    def fast_paths(self) -> FastPaths:
        """Those in use. `check` and `runner` take away any that fail."""

    @property
    def lane(self) -> Stream | None:
        """Where its steps run, on a GPU."""

    @property
    def pass_tokens(self) -> int:
        """The most rows of a forward pass that `working_bytes` leaves room for."""

    def check(self, shape: ModelShape, dtype: torch.dtype) -> None:
        """Takes away the fast paths that do not work. Call it while memory is still free."""

    def attempt(self, path: FastPath, prepare: Callable[[], T]) -> T | None:
        """What `prepare` returns, or None if the path is not in use or now fails."""

    def pack(self, weight: Tensor) -> object:
        """An [outputs, inputs] matrix in the layout that multiplies fastest."""

    def working_bytes(self, config: ModelShape, dtype: torch.dtype) -> int:
        """The memory to leave free for a step."""

    def runner(self, model: Transformer, cache: Tensor) -> Runner:
        """A runner with nothing left to compile. It may write to any block."""


class TorchBackend:
    def __init__(self, card: ModelCard, kv: PagedKvPool, model: object, runner: Runner) -> None:
        self.card = card
        self.kv = kv
        self.model = model
        self.runner = runner
        self.overlaps = runner.overlaps
        # One for the step that runs, and one for the step that is launched meanwhile.
        self._stagings = itertools.cycle([Staging(kv.cache.device), Staging(kv.cache.device)])
        self._no_tokens = self._previous = kv.cache.new_empty(0, dtype=torch.int64)
        self._unsampled: threading.Event | None = None  # set once the last step has its masks

    @torch.inference_mode()
    def launch(self, slices: Sequence[Slice], masks: Masks | None = None) -> Callable[[], Sampled]:
        staging = self._begin()
        with _ending_on_error(staging):
            if masks is None:
                return self._sample_all(self._forward(slices, staging), {}, staging)
            parts = list(self._forward(slices, staging))
        self._unsampled = queued = threading.Event()

        @torch.inference_mode()
        def sample_and_wait() -> Sampled:
            try:
                self.runner.enter()
                with _ending_on_error(staging):
                    wait = self._sample_all(parts, masks(), staging)
            finally:
                parts.clear()  # frees the logits before the next step makes its own
                queued.set()
            return wait()

        return sample_and_wait

    @torch.inference_mode()
    def logits(self, slices: Sequence[Slice]) -> list[_Pass]:
        """Runs a step to its end. Returns the slices that sample with their logits, by pass."""
        staging = self._begin()
        parts = list(self._forward(slices, staging))
        staging.end()
        staging.wait()
        return parts

    def _begin(self) -> Staging:
        if self._unsampled:  # this step is fed from its tokens
            self._unsampled.wait()
            self._unsampled = None
        self.runner.enter()
        staging = next(self._stagings)
        staging.begin()
        return staging

    def _forward(self, slices: Sequence[Slice], staging: Staging) -> Iterator[_Pass]:
        block_tokens = self.kv.cache.shape[2]
        for part in passes(slices, self.runner.pass_tokens):
            logits = self.runner.forward(Batch.of(part, block_tokens), staging, self._previous)
            if sampled := [s for s in part if s.sampling is not None]:
                yield sampled, logits

    def _sample_all(
        self, parts: Iterable[_Pass], masks: Mapping[int, bytes], staging: Staging
    ) -> Callable[[], Sampled]:
        """Queues the rest of a step, and returns what waits for it."""
        results, first = [], 0
        for slices, logits in parts:
            own = {
                row - first: mask for row, mask in masks.items() if 0 <= row - first < len(slices)
            }
            results.append(self._sample(slices, logits, own, staging))
            first += len(slices)
        tokens = torch.cat([self._no_tokens, *(part for part, _ in results)])
        on_host = staging.download(tokens)
        staging.end()
        self._previous = tokens

        def wait() -> Sampled:
            staging.wait()  # even with no token: once a step is reported, a peer may read its KV
            return Sampled(on_host.tolist(), [found for _, read in results for found in read()])

        return wait

    def _sample(
        self, slices: list[Slice], logits: Tensor, masks: Mapping[int, bytes], staging: Staging
    ) -> tuple[Tensor, Callable[[], list[Logprobs]]]:
        samplings = [s.sampling for s in slices if s.sampling is not None]
        positions = [s.start + len(s.token_ids) for s in slices]
        scores = add_biases(logits, samplings, staging)
        scores = penalize(scores, slices, staging)
        scores = apply_masks(scores, masks, staging)
        scores = apply_min_p(scores, samplings, staging)
        tokens = sample(scores, samplings, positions, self.runner.pick, staging)
        return tokens, start_logprobs(logits, tokens, samplings, staging)


@contextlib.contextmanager
def _ending_on_error(staging: Staging) -> Iterator[None]:
    """What was queued still writes KV, into blocks that the caller is about to free."""
    try:
        yield
    except Exception:
        staging.end()
        staging.wait()
        raise
