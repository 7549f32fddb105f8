"""The destination's side of a transfer."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import grpc

from baton.channels import tls_advice
from baton.tls import Certificates
from baton.v1 import kv_pb2, worker_pb2
from baton.worker import SequenceError
from worker_runtime.memory import KvMemory, Parcel
from worker_runtime.transfer.peers import CannotMap, Peer, Peers
from worker_runtime.transfer.transports import GrpcTransport, LocalTransport, Piece, Transport

log = logging.getLogger(__name__)

# Parcels wait for the end of a step, in device memory. All pulls together stage at most this.
_STAGING_BYTES = 256 * 2**20

Land = Callable[[Parcel], "asyncio.Future[None]"]


class Puller:
    def __init__(
        self,
        memory: KvMemory,
        weights: str,
        transport: str,
        timeout_s: float,
        certificates: Certificates | None = None,
    ) -> None:
        self._certificates = certificates
        self._memory = memory
        self._weights = weights
        self._transport = transport
        self._timeout_s = timeout_s
        # One thread, so that a mapping is never closed under a copy that a cancel left running.
        self._copier = ThreadPoolExecutor(1, "kv-pull")
        self._peers = Peers(memory.pool, self._copier, certificates)
        self._local = LocalTransport(memory, timeout_s)
        self._grpc = GrpcTransport(memory, self._copier, timeout_s)
        self._staged_bytes = 0
        self._unstaged = asyncio.Event()

    async def pull(self, order: worker_pb2.Pull, start: int, land: Land) -> None:
        """Hands `land` the tokens from `start` to the order's end, in order and with no gap."""
        wanted = kv_pb2.KvRange(
            attempt=order.source_attempt,
            secret=order.source_secret,
            start=start,
            end=order.end,
            weights=self._weights,
            block_bytes=self._memory.pool.block_bytes,
        )
        source = order.source_address
        try:
            with self._peers.use(source) as peer:
                await self._pull_from(peer, wanted, land)
        except grpc.aio.AioRpcError as error:
            details = error.details() or ""
            advice = tls_advice(details, self._certificates)
            cause = f"{error.code().name}: {advice or details[:200]}"
            if advice:  # the answer is computed again, which would hide the fault for good
                advice = advice.replace("--tls-server-name", "--kv-server-name")
                log.warning("cannot pull KV from %s: %s", source, advice)
            raise SequenceError(f"the pull from {source} got {cause}") from None
        except TimeoutError:
            raise SequenceError(
                f"the pull from {source} got DEADLINE_EXCEEDED: nothing for {self._timeout_s:g} s"
            ) from None

    async def close(self) -> None:
        await self._peers.close()
        await asyncio.to_thread(self._copier.shutdown)

    async def _pull_from(self, peer: Peer, wanted: kv_pb2.KvRange, land: Land) -> None:
        if self._transport != "grpc" and peer.mappable:
            try:
                return await self._copy(self._local, peer, wanted, land)
            except CannotMap:
                if self._transport == "local":
                    raise
                log.info("a source's memory cannot be mapped, so its KV comes by gRPC")
                peer.mappable = False
        return await self._copy(self._grpc, peer, wanted, land)

    async def _copy(
        self, transport: Transport, peer: Peer, wanted: kv_pb2.KvRange, land: Land
    ) -> None:
        block_tokens = self._memory.manager.block_tokens
        start = wanted.start
        async with contextlib.aclosing(transport.fetch(peer, wanted)) as pieces:
            async for piece in pieces:
                end = start + piece.blocks * block_tokens
                if end - block_tokens >= wanted.end:
                    raise SequenceError("the source sent more blocks than were asked for")
                await self._stage(piece, start, min(end, wanted.end), land)
                start = end
        if start < wanted.end:
            raise SequenceError(f"the source stopped at token {start} of {wanted.end}")

    async def _stage(self, piece: Piece, start: int, end: int, land: Land) -> None:
        """Does not wait for the landing, or each piece would take a step."""
        size = piece.blocks * self._memory.pool.block_bytes
        while self._staged_bytes and self._staged_bytes + size > _STAGING_BYTES:
            self._unstaged.clear()
            await self._unstaged.wait()
        self._staged_bytes += size
        try:
            landed = land(Parcel(start, end, await piece.stage()))
        except BaseException:
            self._unstage(size)
            raise
        landed.add_done_callback(lambda _: self._unstage(size))

    def _unstage(self, size: int) -> None:
        self._staged_bytes -= size
        self._unstaged.set()
