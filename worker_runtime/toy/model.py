"""The toy model as a backend: `reference.py`, computed in batches through block tables."""

import time
from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from baton.costs import StepCosts, StepShape
from baton.v1 import worker_pb2
from worker_runtime.backend import ModelCard, Slice
from worker_runtime.toy import reference
from worker_runtime.toy.pool import ToyPool

_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role + ': ' + message.content + '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)

_Indexes = NDArray[np.int64]
_Words = NDArray[np.uint64]


class ToyModel:
    def __init__(self, blocks: int, block_tokens: int, costs: StepCosts, weights: str = "") -> None:
        self._salt = reference.weights_salt(weights)
        self.card = ModelCard(
            weights=f"toy-{self._salt:016x}",
            context_tokens=reference.CONTEXT_TOKENS,
            vocab_size=reference.VOCAB_SIZE,
            eos_token_ids=(reference.EOS_TOKEN_ID,),
            tokenizer=worker_pb2.Tokenizer(chat_template=_CHAT_TEMPLATE),
        )
        self.kv = ToyPool(blocks, block_tokens)
        self._block_tokens = block_tokens
        self._costs = costs
        self._pace = _Pace()
        factors = np.full(reference.CONTEXT_TOKENS + block_tokens, reference.RADIX, np.uint64)
        factors[0] = 1
        self._powers = factors.cumprod()

    def encode(self, data: bytes) -> int:
        return reference.span_features(data)

    def step(self, slices: Sequence[Slice]) -> list[int]:
        self._pace.begin()
        batch = _Batch(slices, self._block_tokens)
        self._write(batch, slices)
        digests = self._read(batch)[[item.sampling is not None for item in slices]]
        salts = [
            reference.sampling_salt(sampling.temperature, sampling.seed)
            for item in slices
            if (sampling := item.sampling) is not None
        ]
        tokens = reference.mix(digests ^ np.array(salts, np.uint64)) % reference.VOCAB_SIZE
        token_ids: list[int] = tokens.tolist()
        self._pace.finish(self._costs.step_ms(batch.shape()) / 1000)
        return token_ids

    def _write(self, batch: "_Batch", slices: Sequence[Slice]) -> None:
        owners, positions = _spread(batch.counts)
        positions += batch.starts[owners]
        firsts = batch.counts.cumsum() - batch.counts
        inputs = _flatten([item.token_ids for item in slices]).astype(np.uint64)
        for index, item in enumerate(slices):
            for start, end, features in item.encoded:
                inputs[(owners == index) & (start <= positions) & (positions < end)] = features
        hashes = reference.mix(
            (inputs ^ self._salt) + positions.astype(np.uint64) * reference.RADIX
        )
        words = self.kv.words.reshape(-1)
        before = words[batch.slots(np.arange(len(slices)), batch.starts - 1)] * (batch.starts > 0)
        sums = hashes.cumsum()
        words[batch.slots(owners, positions)] = sums + (before - (sums - hashes)[firsts])[owners]

    def _read(self, batch: "_Batch") -> _Words:
        """Each sequence's digest, from every one of its KV entries."""
        size = self._block_tokens
        blocks = self.kv.words.take(batch.tables, axis=0)
        used_of_last = batch.ends - (batch.table_lengths - 1) * size
        lasts = batch.table_starts + batch.table_lengths - 1
        blocks[lasts] *= np.arange(size) < used_of_last[:, None]
        _, ranks = _spread(batch.table_lengths)
        sums = np.einsum("bt,t->b", blocks, self._powers[:size]) * self._powers[ranks * size]
        digests: _Words = np.add.reduceat(sums, batch.table_starts)
        return digests


class _Batch:
    """A step's slices as arrays, with their block tables end to end."""

    def __init__(self, slices: Sequence[Slice], block_tokens: int) -> None:
        self._block_tokens = block_tokens
        self.starts = np.array([item.start for item in slices])
        self.counts = np.array([len(item.token_ids) for item in slices])
        self.ends = self.starts + self.counts
        self.table_lengths = -(-self.ends // block_tokens)
        self.table_starts = self.table_lengths.cumsum() - self.table_lengths
        lengths = zip(slices, self.table_lengths.tolist(), strict=True)
        self.tables = _flatten([item.blocks[:length] for item, length in lengths])

    def slots(self, owners: _Indexes, positions: _Indexes) -> _Indexes:
        ranks, offsets = np.divmod(positions, self._block_tokens)
        slots: _Indexes = self.tables[self.table_starts[owners] + ranks] * self._block_tokens
        return slots + offsets

    def shape(self) -> StepShape:
        decodes = self.counts == 1
        chunk_counts = self.counts[~decodes]
        pairs = chunk_counts @ (self.starts + self.ends)[~decodes] / 2
        return StepShape(
            int(decodes.sum()), int(self.ends[decodes].sum()), int(chunk_counts.sum()), float(pairs)
        )


class _Pace:
    """Makes steps last as long as they should, with all the work around them counted in.

    What the thread computed since the last step, and what that step overslept, comes off this one.
    Time spent waiting for orders does not.
    """

    def __init__(self) -> None:
        self._late_s = 0.0
        self._cpu_s: float | None = None
        self._began = 0.0

    def begin(self) -> None:
        self._began = time.perf_counter()
        if self._cpu_s is not None:
            self._late_s += max(0.0, time.thread_time() - self._cpu_s)

    def finish(self, duration_s: float) -> None:
        deadline = self._began + duration_s - min(self._late_s, duration_s / 2)
        time.sleep(max(0.0, deadline - time.perf_counter()))
        self._late_s = time.perf_counter() - deadline
        self._cpu_s = time.thread_time()


def _flatten(lists: Iterable[Sequence[int]]) -> _Indexes:
    return np.fromiter(chain.from_iterable(lists), np.int64)


def _spread(counts: _Indexes) -> tuple[_Indexes, _Indexes]:
    """For counts of 2 and 3: the owners 0 0 1 1 1, and the ranks 0 1 0 1 2."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
