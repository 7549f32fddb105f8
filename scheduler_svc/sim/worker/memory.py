"""A modelled worker's sequences, and the device and host memory that they hold."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice

from scheduler_svc.core.messages import WorkerSpec
from scheduler_svc.sim.client import Client
from scheduler_svc.sim.pool import BlockPool
from scheduler_svc.sim.violation import require

_NEVER = 2**29  # past any grant


@dataclass(slots=True, eq=False)
class ModelledSequence:
    id: int
    client: Client
    seed: int
    hashes: Sequence[int]
    length: int
    limit: int  # of its length, which the worker knows
    end: int  # where its answer really ends, which it does not
    last_token: int
    caches_answer: bool = False
    computed: int = 0
    next_decode: int = _NEVER  # its position, counting the steps under way
    grant: int = 0
    blocks: int = 0
    host_blocks: int = 0
    prefilled: bool = False
    swapped: bool = False  # from the start of a swap out to the end of the swap in
    live: bool = True
    encoded: set[int] = field(default_factory=set)


class Memory:
    def __init__(self, spec: WorkerSpec) -> None:
        self.spec = spec
        self.pool = BlockPool(spec.kv_blocks)
        self.host: dict[int, None] = {}  # its cache, oldest first
        self.sequences: dict[int, ModelledSequence] = {}
        self.block_tokens = spec.block_tokens
        self._host_free = spec.host_blocks

    def allocate(self, sequence: ModelledSequence, tokens: int) -> None:
        more = self._blocks_for(tokens) - sequence.blocks
        if more > 0:
            hashes = () if sequence.blocks else sequence.hashes
            self.pool.allocate(hashes, more - len(hashes))
            sequence.blocks += more

    def free(self, sequence: ModelledSequence) -> None:
        if sequence.blocks:
            self.pool.free(sequence.hashes, sequence.blocks - len(sequence.hashes))
            sequence.blocks = 0

    def allocate_on_host(self, sequence: ModelledSequence) -> None:
        sequence.host_blocks = self._blocks_for(sequence.computed)
        self._host_free -= sequence.host_blocks
        require(self._host_free >= 0, "ordered past its host memory")
        self.drop_from_host(list(islice(self.host, max(0, -self._host_room()))))

    def add_to_host(self, hashes: list[int]) -> int:
        """As many as fit."""
        new = [digest for digest in hashes if digest not in self.host][: self._host_room()]
        self.host.update(dict.fromkeys(new))
        return len(new)

    def drop_from_host(self, hashes: Sequence[int]) -> None:
        for digest in hashes:
            self.host.pop(digest, None)

    def free_on_host(self, sequence: ModelledSequence) -> None:
        self._host_free += sequence.host_blocks
        sequence.host_blocks = 0

    def forget(self, sequence: ModelledSequence) -> None:
        if sequence.caches_answer and sequence.blocks and not sequence.swapped:
            ends = len(sequence.hashes), sequence.computed // self.block_tokens
            self.pool.name(more := sequence.client.hashes_between(*ends, self.block_tokens))
            sequence.hashes = [*sequence.hashes, *more]
        self.free(sequence)
        self.free_on_host(sequence)
        sequence.live = False
        del self.sequences[sequence.id]

    def write(self, sequence: ModelledSequence, start: int, end: int) -> None:
        self.pool.write(sequence.hashes[start // self.block_tokens : end // self.block_tokens])
        sequence.computed = end

    def refresh(self, sequence: ModelledSequence) -> None:
        """Takes note of shared KV that others have written since the last look."""
        if not (sequence.swapped or sequence.prefilled):
            size = self.block_tokens
            written = self.pool.written_from(sequence.hashes, sequence.computed // size)
            sequence.computed = max(sequence.computed, written * size)

    def missing_tokens(self, hashes: Sequence[int], tokens: int) -> int:
        """How many of `tokens` are not on the device. `hashes` name their leading blocks."""
        size = self.block_tokens
        return tokens - self.pool.count_written(hashes[: tokens // size]) * size

    def _host_room(self) -> int:
        return self.spec.host_cache_room(self.spec.host_blocks - self._host_free) - len(self.host)

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_tokens)
