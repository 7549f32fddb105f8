"""A modelled worker's copies of cached blocks, between its tiers and from other workers."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import filterfalse, takewhile

from scheduler_svc.core.messages import BlocksCopied, Tier
from scheduler_svc.core.state.plan import (
    CacheOrder,
    CopyBlocks,
    DemoteBlocks,
    DropBlocks,
    ShareBlocks,
)
from scheduler_svc.sim.clock import Clock
from scheduler_svc.sim.violation import require
from scheduler_svc.sim.worker.copies import Copier, Copy, Wait, run
from scheduler_svc.sim.worker.memory import Memory

_SHARE_WAIT_S = 1.0
_SHARE_LOOKS = 50


class CacheCopies:
    """It lasts for one epoch."""

    def __init__(self, memory: Memory, copier: Copier, clock: Clock, commit: Wait) -> None:
        self.done: list[BlocksCopied] = []  # and not yet reported
        self._memory = memory
        self._copier = copier
        self._clock = clock
        self._commit = commit
        self._copies: dict[int, Copy] = {}
        self._dropped: dict[int, set[int]] = {}  # since each copy began
        self._shares: dict[int, tuple[Sequence[int], float]] = {}  # with when each expires

    def apply(self, order: CacheOrder) -> None:
        spec = self._memory.spec
        match order:
            case CopyBlocks():
                require(order.source is None or spec.can_share, "it was told to pull, and cannot")
                local = order.source is None or order.to is Tier.HOST
                require(spec.can_cache_on_host or not local, "it has no host cache")
                self._dropped[order.id] = set()
                copy = self._copies[order.id] = self._copy(order)
                run(copy)
            case ShareBlocks(copy_id, hashes, lifetime_ms):
                require(spec.can_share, "it was told to share blocks, and cannot")
                now_s = self._clock.now_s
                self._shares = {key: each for key, each in self._shares.items() if each[1] > now_s}
                self._shares[copy_id] = (hashes, now_s + lifetime_ms / 1e3)
            case DropBlocks(hashes):
                self._memory.drop_from_host(hashes)
                for dropped in self._dropped.values():
                    dropped.update(hashes)
            case DemoteBlocks(hashes):
                require(spec.can_cache_answers, "it was told to demote blocks, and cannot")
                self._memory.pool.demote(hashes)

    def close(self) -> None:
        for copy in self._copies.values():
            copy.close()
        self._shares.clear()

    def _copy(self, order: CopyBlocks) -> Copy:
        memory, started_s, to_host = self._memory, self._clock.now_s, order.to is Tier.HOST
        has = memory.host.__contains__ if to_host else memory.pool.is_written
        source = self._source_of(order)
        result = self._copier.result() if order.source else "ok"
        if result == "hang":
            yield lambda resume: None
        if order.source:
            yield self._copier.round_trip
            for _ in range(_SHARE_LOOKS):  # the source may not have its own order yet
                if order.id not in source._shares:
                    yield partial(self._copier.after, _SHARE_WAIT_S / _SHARE_LOOKS)
        lacking = list(filterfalse(has, order.block_hashes))
        readable = source._readable(order, lacking) if result == "ok" else []
        tokens = len(readable) * memory.block_tokens
        if order.source:
            yield from self._copier.from_worker(source._copier, tokens)
            yield self._copier.round_trip
        else:
            yield from (self._copier.to_host if to_host else self._copier.from_host)(tokens)
        readable = source._readable(order, readable)
        yield self._commit
        dropped = self._dropped.pop(order.id)
        if to_host:
            copied = memory.add_to_host(list(takewhile(lambda h: h not in dropped, readable)))
        else:
            memory.pool.write(readable := list(takewhile(memory.pool.is_held, readable)))
            copied = len(readable)
        del self._copies[order.id]
        blocks = len(list(takewhile(has, order.block_hashes)))
        refused = order.source and (result != "ok" or not source._is_shared(order))
        duration_ms = (self._clock.now_s - started_s) * 1e3
        error = "the source refused" if refused else ""
        self.done.append(BlocksCopied(order.id, blocks, copied, duration_ms, error))

    def _source_of(self, order: CopyBlocks) -> CacheCopies:
        if order.source is None:
            return self
        source: CacheCopies = order.source.payload.worker.cache_copies
        same = source._memory.spec.weights == self._memory.spec.weights
        require(same, "cached blocks were ordered across weights")
        return source

    def _is_shared(self, order: CopyBlocks) -> bool:
        hashes, until_s = self._shares.get(order.id, ((), 0.0))
        require(not hashes or hashes == order.block_hashes, "other blocks were shared")
        return self._clock.now_s < until_s

    def _readable(self, order: CopyBlocks, hashes: list[int]) -> list[int]:
        """The leading ones that this worker, as the order's source, would give now."""
        host, is_written = self._memory.host, self._memory.pool.is_written
        if order.source is None:
            return list(
                takewhile(is_written if order.to is Tier.HOST else host.__contains__, hashes)
            )
        if not self._is_shared(order):
            return []
        return list(takewhile(lambda digest: digest in host or is_written(digest), hashes))
