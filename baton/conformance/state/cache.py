"""Copies of cached blocks, and news of a server's cache. Each `apply` raises Violation."""

from dataclasses import dataclass, field

from baton.conformance.results import Violation
from baton.v1 import worker_pb2 as pb

MAX_STORED_HASHES = 2**22


@dataclass
class Copies:
    """Those of one epoch, by id."""

    ordered: dict[int, pb.CopyBlocks] = field(default_factory=dict)
    done: dict[int, pb.BlocksCopied] = field(default_factory=dict)

    def apply(self, done: pb.BlocksCopied) -> None:
        if done.id not in self.ordered:
            raise Violation(
                f"It reported BlocksCopied for copy {done.id}, which this stream never ordered. "
                "Give the order's `id`, and report no copy of an earlier stream."
            )
        if done.id in self.done:
            raise Violation(f"It reported copy {done.id} twice. Each gets one BlocksCopied.")
        hashes = self.ordered[done.id].block_hashes
        if max(done.blocks, done.copied_blocks) > len(hashes):
            raise Violation(
                f"It reported `blocks` {done.blocks} and `copied_blocks` {done.copied_blocks} for "
                f"a copy of {len(hashes)}. Count blocks, not tokens, and only those of the order."
            )
        if any(str(each) in done.error or f"{each:x}" in done.error.lower() for each in hashes):
            raise Violation(
                "The `error` of a BlocksCopied quotes a block's hash. Leave it out: errors are "
                "logged, and a hash can confirm a guess at a prompt."
            )
        self.done[done.id] = done


@dataclass
class ServerCache:
    """What the CacheNews of one epoch add up to."""

    stored: set[int] = field(default_factory=set)
    incomplete: bool = True

    def apply(self, news: pb.CacheNews) -> None:
        if news.cleared:
            self.stored.clear()
        self.stored.difference_update(news.removed)
        self.stored.update(news.stored)
        self.incomplete = news.incomplete
        if len(self.stored) > MAX_STORED_HASHES:
            self.stored, self.incomplete = set(), True
