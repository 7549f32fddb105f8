"""A modelled client: one row of a trace, and the answer that it should get."""

from array import array
from collections.abc import Sequence
from functools import partial

from xxhash import xxh3_64_intdigest

from baton.workload.rows import RequestRecord, TraceRow
from scheduler_svc.core.messages import ORDINARY
from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.core.state.entities import Request


def next_token(previous: int, seed: int) -> int:
    """Each token follows from the one before, so one lost or doubled changes all the rest."""
    return (previous * 75 + seed) % 65537


class Client:
    """`weights` is empty until the first token has come."""

    def __init__(
        self, index: int, row: TraceRow, name: str = "", encoder_spans: Sequence[range] = ()
    ) -> None:
        self.row = row
        self.name = name or f"request-{index}"
        self.encoder_spans = encoder_spans
        self.record = RequestRecord(index, row.arrival_s)
        self.request: Request | None = None  # as the present scheduler knows it
        self.received = array("i")
        self.last_token_ms = 0.0
        self.weights = ""
        self.needs = ORDINARY
        self.streams = True  # or its passthrough shows nothing until its end
        self.poison = False  # it crashes any worker that runs it
        self._salt = 0

    @property
    def answer_tokens(self) -> int:
        """Where the model ends the answer, unless the scheduler's limit comes first."""
        row = self.row
        return (row.max_tokens or row.output_length) if row.ignore_eos else row.output_length

    def seed(self, weights: str) -> int:
        return xxh3_64_intdigest(weights.encode(), self.record.index) % 65536 + 1

    def make_request(self, settings: CoreSettings, now_s: float) -> Request:
        """After a scheduler's death, this resumes from what was received."""
        row = self.row
        salt = self._salt = xxh3_64_intdigest(settings.cache_salt(row.tenant).encode())
        self.request = Request(
            self.name,
            row.input_length,
            now_s,
            priority=row.priority,
            tenant=row.tenant,
            max_tokens=row.max_tokens,
            ignore_eos=row.ignore_eos,
            ttft_slo_ms=row.ttft_slo_ms,
            tpot_slo_ms=row.tpot_slo_ms,
            encoder_spans=self.encoder_spans,
            hash_blocks=partial(block_hashes, row, salt) if row.hash_ids else None,
            hash_answer=self._hash_answer if row.hash_ids else None,
            session_id=row.session_id,
            ends_session=row.ends_session,
            output=array("i", self.received),
            weights=self.weights,
            needs=self.needs,
            whole=not self.streams,
            resumed=self.request is not None,
            payload=self,
        )
        return self.request

    def hashes_between(self, first: int, stop: int, block_tokens: int) -> Sequence[int]:
        """Of its prompt and answer. Blocks that its `hash_ids` do not reach are its alone."""
        known = _hashes(self.row, self._salt, block_tokens, first, stop * block_tokens)
        own = (b"%d %d" % (self.record.index, block) for block in range(first + len(known), stop))
        return known + array("Q", map(xxh3_64_intdigest, own))

    def _hash_answer(
        self, block_tokens: int, hashes: Sequence[int], output: "array[int]"
    ) -> Sequence[int]:
        stop = (self.row.input_length + len(output)) // block_tokens
        return self.hashes_between(len(hashes), stop, block_tokens)


def block_hashes(row: TraceRow, salt: int, block_tokens: int) -> Sequence[int]:
    return _hashes(row, salt, block_tokens, 0, row.input_length - 1)


def _hashes(row: TraceRow, salt: int, block_tokens: int, first: int, tokens: int) -> "array[int]":
    prefixes = [salt]
    for hash_id in row.hash_ids:
        prefixes.append(xxh3_64_intdigest(b"%d" % hash_id, prefixes[-1]))
    known_tokens = min(tokens, len(row.hash_ids) * row.hash_block_tokens)
    ends = range((first + 1) * block_tokens, known_tokens + 1, block_tokens)
    return array("Q", [prefixes[(end - 1) // row.hash_block_tokens + 1] ^ end for end in ends])
