"""Channels to other workers and mappings of their pools, kept from one pull to the next."""

import asyncio
import contextlib
import json
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from typing import Any

import grpc

from baton.net.channels import CHANNEL_OPTIONS, open_channel
from baton.net.tls import Certificates
from baton.v1 import kv_pb2
from baton.v1.kv_pb2_grpc import KvServiceStub
from baton.worker import SequenceError
from worker_runtime.backend import KvPool, PeerPool
from worker_runtime.host.pool import MappedHostPool

MAX_PEERS = 64

# A connection of its own, or a new channel would inherit the last one's wait to reconnect.
_OPTIONS = (*CHANNEL_OPTIONS, ("grpc.use_local_subchannel_pool", 1))


class CannotMap(SequenceError):
    """The source's pool is out of this process's reach."""


class Peer:
    """Another worker. Its mappings are only ever used on `copier`, which has one thread."""

    def __init__(self, channel: grpc.aio.Channel, pool: KvPool, copier: Executor) -> None:
        self.channel = channel
        self.stub = KvServiceStub(self.channel)
        # Its responses are left as bytes. See frames.py.
        self.read: grpc.aio.UnaryStreamMultiCallable[kv_pb2.ReadRequest, bytes] = (
            channel.unary_stream("/baton.v1.KvService/Read", kv_pb2.ReadRequest.SerializeToString)
        )
        # By `KvRange.cached`, since its host memory may be out of reach while its GPU is not.
        self.mappable = {False: True, True: True}
        self.on_close: list[Callable[[], None]] = []
        self.users = 0
        self.idle = asyncio.Event()
        self._pool = pool
        self._copier = copier
        self._mappings: dict[bool, tuple[str, PeerPool]] = {}  # by whether it is the host's

    async def gather(self, found: kv_pb2.LocateResponse, blocks: Sequence[int]) -> Any:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._copier, self._gather, found, blocks)

    async def lost(self) -> None:
        """Returns when the connection has failed or ended."""
        state = self.channel.get_state()
        while state != grpc.ChannelConnectivity.TRANSIENT_FAILURE:
            await self.channel.wait_for_state_change(state)
            if state == grpc.ChannelConnectivity.READY:
                return
            state = self.channel.get_state()

    async def close(self) -> None:
        self._copier.submit(self._unmap)
        for call in self.on_close:
            call()
        await self.channel.close()

    def _gather(self, found: kv_pb2.LocateResponse, blocks: Sequence[int]) -> Any:
        known = self._mappings.get(found.on_host)
        if known and known[0] != found.pool:  # it has restarted
            self._unmap()
        if found.on_host not in self._mappings:
            self._mappings[found.on_host] = found.pool, self._map(found)
        return self._mappings[found.on_host][1].gather(blocks)

    def _map(self, found: kv_pb2.LocateResponse) -> PeerPool:
        try:
            shared = json.loads(found.pool)
            return (
                MappedHostPool(self._pool, shared) if found.on_host else self._pool.attach(shared)
            )
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise CannotMap(
                "the source's memory cannot be mapped; use --kv-transport auto or grpc"
            ) from error

    def _unmap(self) -> None:
        while self._mappings:
            _, (_, mapping) = self._mappings.popitem()
            mapping.close()


class Peers:
    """Forgets a peer as soon as its connection ends: a mapping would pin a dead worker's memory."""

    def __init__(self, pool: KvPool, copier: Executor, certificates: Certificates | None) -> None:
        self._certificates = certificates
        self._pool = pool
        self._copier = copier
        self._known: OrderedDict[str, tuple[Peer, asyncio.Task[None]]] = OrderedDict()
        self._owners: set[asyncio.Task[None]] = set()

    @contextlib.contextmanager
    def use(self, address: str) -> Iterator[Peer]:
        if address not in self._known:
            self._add(address)
        self._known.move_to_end(address)
        peer, _ = self._known[address]
        peer.users += 1
        peer.idle.clear()
        try:
            yield peer
        finally:
            peer.users -= 1
            if not peer.users:
                peer.idle.set()

    async def close(self) -> None:
        for owner in self._owners:
            owner.cancel()
        await asyncio.gather(*self._owners, return_exceptions=True)

    def _add(self, address: str) -> None:
        if len(self._known) >= MAX_PEERS:
            _, (_, watch) = self._known.popitem(last=False)
            watch.cancel()
        peer = Peer(open_channel(address, self._certificates, _OPTIONS), self._pool, self._copier)
        watch = asyncio.create_task(peer.lost())
        self._known[address] = (peer, watch)
        owner = asyncio.create_task(self._close_when_done(address, peer, watch))
        self._owners.add(owner)
        owner.add_done_callback(self._owners.discard)

    async def _close_when_done(self, address: str, peer: Peer, watch: asyncio.Task[None]) -> None:
        """Closes the peer once it is lost or evicted, and its last pull has ended."""
        try:
            await asyncio.wait([watch])
            if self._known.get(address) == (peer, watch):
                del self._known[address]
            await peer.idle.wait()
        finally:
            watch.cancel()
            await peer.close()
