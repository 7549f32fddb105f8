"""The destination's side of a transfer."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import grpc

from baton.net.channels import tls_advice
from baton.net.tls import Certificates
from baton.v1 import kv_pb2
from baton.v1 import worker_pb2 as pb
from baton.worker import Commit, SequenceError
from worker_runtime.memory import KvBuffer, KvMemory, pieces
from worker_runtime.transfer.nixl import NixlTransport
from worker_runtime.transfer.peers import CannotMap, Peer, Peers
from worker_runtime.transfer.queues import CopyQueues
from worker_runtime.transfer.staging import Staging, Write, Written
from worker_runtime.transfer.transports import DirectTransport, GrpcTransport, Transport, part_of

log = logging.getLogger(__name__)

T = TypeVar("T")

_Runs = list[tuple[int, int]]
_Copy = Callable[[Transport, Peer], Awaitable[T]]
_LOST = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)


class SourceLost(SequenceError):
    """The source is dead, hung or out of reach."""


class Puller:
    def __init__(
        self,
        memory: KvMemory,
        weights: str,
        transport: str,
        timeout_s: float,
        certificates: Certificates | None = None,
        nixl: NixlTransport | None = None,
    ) -> None:
        self._certificates = certificates
        self._memory = memory
        self._weights = weights
        self._transport = transport
        self._timeout_s = timeout_s
        # One thread, so that a mapping is never closed under a copy that a cancel left running.
        self._copier = ThreadPoolExecutor(1, "kv-pull")
        self._peers = Peers(memory.pool, self._copier, certificates)
        self._nixl = nixl
        self._direct = nixl or DirectTransport(memory, timeout_s)
        self._grpc = GrpcTransport(memory, self._copier, timeout_s)
        self._staging = Staging(memory)
        self._queues = CopyQueues()

    async def pull(self, order: pb.Pull, commit: Commit) -> int:
        """Fetches what the sequence lacks once prefetches are in, and returns how many tokens."""
        memory = self._memory
        table = memory.allocations[order.attempt].table
        async with self._queues.acquire(order):
            runs = memory.missing_ranges(table, 0, order.end)
            write = partial(memory.write, order.attempt)
            await self._fetch(order, runs, lambda buffer: commit(partial(write, buffer)))
        commit(partial(memory.manager.count_computed, table))
        return sum(end - start for start, end in runs)

    async def prefetch(self, order: pb.Prefetch, commit: Commit) -> None:
        memory, size = self._memory, self._memory.manager.block_tokens
        hashes, offset = list(order.block_hashes), order.first_block * size

        def write(buffer: KvBuffer) -> Written:
            named = hashes[(buffer.start - offset) // size : (buffer.end - offset) // size]
            return commit(partial(memory.write_to_cache, named, buffer.data))

        async with self._queues.acquire(order) as worth_it:
            if worth_it:
                runs = memory.uncached_ranges(hashes[: memory.manager.fitting(hashes)], offset)
                if written := await self._fetch(order, runs, write):
                    await asyncio.shield(written)

    async def read_cached(self, order: pb.CopyBlocks, first: int, end: int) -> Any:
        """Some of the order's blocks from `first` on, short of `end`. Empty: that one is gone."""
        size = self._memory.manager.block_tokens
        wanted = self._range(order.id, order.source_secret, first * size, end * size)
        wanted.cached = True

        def read(transport: Transport, peer: Peer) -> Awaitable[Any]:
            most = wanted.start + self._memory.piece_tokens(transport.piece_bytes)
            return transport.read_cached(peer, part_of(wanted, wanted.start, min(wanted.end, most)))

        return await self._from_source(order.source_address, read, cached=True)

    async def close(self) -> None:
        await self._peers.close()
        if self._nixl:
            await self._nixl.close()
        await asyncio.to_thread(self._copier.shutdown)

    async def _fetch(
        self, order: pb.Pull | pb.Prefetch, runs: _Runs, write: Write
    ) -> Written | None:
        if not runs:
            return None
        wanted = self._range(order.source_attempt, order.source_secret, runs[0][0], runs[-1][1])

        async def copy(transport: Transport, peer: Peer) -> Written | None:
            piece_tokens = self._memory.piece_tokens(transport.piece_bytes)
            spans = (span for start, end in runs for span in pieces(start, end, piece_tokens))
            fetch = await transport.open(peer, wanted)
            return await self._staging.move(spans, fetch, write, transport.at_once)

        return await self._from_source(order.source_address, copy, cached=False)

    def _range(self, attempt: int, secret: bytes, start: int, end: int) -> kv_pb2.KvRange:
        return kv_pb2.KvRange(
            attempt=attempt,
            secret=secret,
            start=start,
            end=end,
            weights=self._weights,
            block_bytes=self._memory.pool.block_bytes,
        )

    async def _from_source(self, source: str, copy: _Copy[T], cached: bool) -> T:
        try:
            with self._peers.use(source) as peer:
                return await self._by_best_transport(peer, copy, cached)
        except grpc.aio.AioRpcError as error:
            details = error.details() or ""
            advice = tls_advice(details, self._certificates)
            cause = f"{error.code().name}: {advice or details[:200]}"
            if advice:  # the answer is computed again, which would hide the fault for good
                advice = advice.replace("--tls-server-name", "--kv-server-name")
                log.warning("cannot pull KV from %s: %s", source, advice)
            kind = SourceLost if error.code() in _LOST else SequenceError
            raise kind(f"the pull from {source} got {cause}") from None
        except TimeoutError:
            raise SourceLost(
                f"the pull from {source} got DEADLINE_EXCEEDED: nothing for {self._timeout_s:g} s"
            ) from None

    async def _by_best_transport(self, peer: Peer, copy: _Copy[T], cached: bool) -> T:
        if self._transport != "grpc" and peer.mappable[cached]:
            try:
                return await copy(self._direct, peer)
            except CannotMap:
                if self._transport != "auto":
                    raise
                log.info("a source's memory cannot be mapped, so its KV comes by gRPC")
                peer.mappable[cached] = False
        return await copy(self._grpc, peer)
