"""The toy model as a backend: `reference.py`, computed in batches through block tables."""

from array import array
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, compress

import numpy as np
from numpy.typing import NDArray

from baton.v1 import worker_pb2
from worker_runtime.backend import Masks, ModelCard, Sampled, Slice
from worker_runtime.toy import reference
from worker_runtime.toy.chat import CHAT_TEMPLATE, has_tools
from worker_runtime.toy.pool import ToyPool

_Indexes = NDArray[np.int64]
_Words = NDArray[np.uint64]


class ToyModel:
    """A step touches the pool only when it is waited for, so it is as late as a device's."""

    overlaps = True

    def __init__(
        self,
        blocks: int,
        block_tokens: int,
        weights: str = "",
        context_tokens: int = reference.CONTEXT_TOKENS,
    ) -> None:
        self._salt = reference.weights_salt(weights)
        self.card = ModelCard(
            weights=f"toy-{self._salt:016x}",
            context_tokens=context_tokens,
            vocab_size=reference.VOCAB_SIZE,
            eos_token_ids=(reference.EOS_TOKEN_ID,),
            tokenizer=worker_pb2.Tokenizer(chat_template=CHAT_TEMPLATE, tool_format="hermes"),
        )
        self.kv = ToyPool(blocks, block_tokens)
        self._block_tokens = block_tokens
        factors = np.full(context_tokens + block_tokens, reference.RADIX, np.uint64)
        factors[0] = 1
        self._powers = factors.cumprod()
        self._last_token_ids: list[int] = []

    def encode(self, data: bytes) -> int:
        return reference.span_features(data)

    def launch(self, slices: Sequence[Slice], masks: Masks | None = None) -> Callable[[], Sampled]:
        return partial(self._run, _Batch(slices, self._block_tokens), masks)

    def _run(self, batch: "_Batch", masks: Masks | None) -> Sampled:
        self._write(batch)
        salts = [
            reference.seed_salt(sampling.seed) if sampling and sampling.temperature > 0 else 0
            for sampling in batch.samplings
        ]
        draws = reference.mix(self._read(batch) ^ np.array(salts, np.uint64))
        token_ids, logprobs = (draws % reference.VOCAB_SIZE).tolist(), []
        allowed = {}
        if masks:
            indexes = list(compress(range(len(token_ids)), batch.samplings))
            allowed = {indexes[row]: mask for row, mask in masks().items()}
        for index, sampling in enumerate(batch.samplings):
            if sampling and (
                sampling.logprobs is not None
                or sampling.logit_bias
                or index in batch.histories
                or index in allowed
            ):
                history, prompt_tokens = batch.histories.get(index, ([], 0))
                if history and batch.fed_from[index] >= 0:
                    history.append(self._last_token_ids[batch.fed_from[index]])
                token_ids[index], odds = reference.choose(
                    int(draws[index]), sampling, history, prompt_tokens, allowed.get(index)
                )
                if sampling.logprobs is not None:
                    logprobs.append(odds)
        self._last_token_ids = list(compress(token_ids, batch.samplings))
        return Sampled(self._last_token_ids, logprobs)

    def _write(self, batch: "_Batch") -> None:
        indexes = np.arange(len(batch.starts))
        owners = indexes.repeat(batch.counts)  # the slice of each new token
        firsts = batch.counts.cumsum() - batch.counts
        positions = np.arange(len(owners)) + (batch.starts - firsts)[owners]
        inputs = batch.token_ids
        fed = batch.fed_from >= 0
        inputs[firsts[fed]] = np.array(self._last_token_ids, np.uint64)[batch.fed_from[fed]]
        for index in compress(indexes.tolist(), batch.encoded):
            for start, end, features in batch.encoded[index]:
                inputs[(owners == index) & (start <= positions) & (positions < end)] = features
        hashes = reference.mix(
            (inputs ^ self._salt) + positions.astype(np.uint64) * reference.RADIX
        )
        words = self.kv.words.reshape(-1)
        before = words[batch.slots(indexes, batch.starts - 1)] * (batch.starts > 0)
        sums = hashes.cumsum()
        words[batch.slots(owners, positions)] = sums + (before - (sums - hashes)[firsts])[owners]

    def _read(self, batch: "_Batch") -> _Words:
        """Each sequence's digest, from every one of its KV entries."""
        size = self._block_tokens
        blocks = self.kv.words.take(batch.tables, axis=0)
        used_of_last = batch.ends - (batch.table_lengths - 1) * size
        lasts = batch.table_starts + batch.table_lengths - 1
        blocks[lasts] *= np.arange(size) < used_of_last[:, None]
        ranks = np.arange(len(blocks)) - batch.table_starts.repeat(batch.table_lengths)
        sums = (blocks @ self._powers[:size]) * self._powers[::size].take(ranks)
        digests: _Words = np.add.reduceat(sums, batch.table_starts)
        return digests


class _Batch:
    """A step's slices as arrays, with their block tables end to end."""

    def __init__(self, slices: Sequence[Slice], block_tokens: int) -> None:
        self._block_tokens = block_tokens
        token_ids, starts, tables, samplings, self.encoded, _, _, fed_from = zip(
            *slices, strict=True
        )
        self.samplings = samplings
        self.fed_from = np.array([-1 if index is None else index for index in fed_from])
        self.histories = {
            index: (list(item.history), item.prompt_tokens)
            for index, item in enumerate(slices)
            if item.sampling and (item.sampling.penalizes or has_tools(item.history))
        }
        self.token_ids = np.fromiter(chain.from_iterable(token_ids), np.uint64)
        self.starts = np.array(starts)
        self.counts = np.fromiter(map(len, token_ids), np.int64)
        self.ends = self.starts + self.counts
        self.table_lengths = -(-self.ends // block_tokens)
        self.table_starts = self.table_lengths.cumsum() - self.table_lengths
        joined = array("q")
        for table, length in zip(tables, self.table_lengths.tolist(), strict=True):
            joined.extend(table if len(table) == length else table[:length])
        self.tables = np.frombuffer(joined, np.int64)

    def slots(self, owners: _Indexes, positions: _Indexes) -> _Indexes:
        ranks, offsets = np.divmod(positions, self._block_tokens)
        slots: _Indexes = self.tables[self.table_starts[owners] + ranks] * self._block_tokens
        return slots + offsets
