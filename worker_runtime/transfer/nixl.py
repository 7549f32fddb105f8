"""The `nixl` transport: the destination reads the source's pool by RDMA, or whatever UCX finds."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from baton.v1 import kv_pb2
from baton.worker import SequenceError
from worker_runtime.backend import Extent
from worker_runtime.memory import KvMemory
from worker_runtime.transfer.nixl_agent import memory_kind, offer_of, start_agent
from worker_runtime.transfer.peers import Peer
from worker_runtime.transfer.transports import DirectTransport

T = TypeVar("T")

_SLOTS = 8
_SLOT_BYTES = 16 * 2**20
_FIRST_POLL_S, _LONGEST_POLL_S = 0.001, 0.05


class NixlTransport(DirectTransport):
    """Reads go to a few slots that are registered once, and never to the pool.

    A read that was given up may still write its slot, so the slot is lent again only when that read
    has ended. The agent is used on one thread.
    """

    piece_bytes = _SLOT_BYTES

    def __init__(self, memory: KvMemory, timeout_s: float, kv_host: str) -> None:
        """Registers the pools, so that this worker is a source too. Raises StartupError."""
        super().__init__(memory, timeout_s)
        self._pool = pool = memory.pool
        slots = [
            pool.new_buffer(max(1, _SLOT_BYTES // pool.block_bytes), False) for _ in range(_SLOTS)
        ]
        self._all_slots = slots  # they must last as long as the agent
        sources = {False: (pool.extent(), pool.blocks)}  # by whether it is the host's
        if memory.host.max_cached:
            sources[True] = memory.host.pool.extent(), memory.host.pool.slots
        extents = [extent for extent, _ in sources.values()]
        self._agent = start_agent([*extents, *map(pool.extent, slots)], kv_host)
        self.offer = {tier: offer_of(self._agent, *source) for tier, source in sources.items()}
        self._slots: asyncio.Queue[Any] = asyncio.Queue()
        for slot in slots:
            self._slots.put_nowait(slot)
        self._thread = ThreadPoolExecutor(1, "kv-nixl")
        self._reads: set[asyncio.Task[Any]] = set()
        self._users: dict[str, set[Peer]] = {}  # by the name of a remote agent

    async def close(self) -> None:
        for read in self._reads:
            read.cancel()
        await asyncio.gather(*self._reads, return_exceptions=True)
        await asyncio.to_thread(self._thread.shutdown)

    def _locating(self, wanted: kv_pb2.KvRange) -> kv_pb2.LocateRequest:
        return kv_pb2.LocateRequest(range=wanted, nixl=True)

    async def _copy(self, peer: Peer, found: kv_pb2.LocateResponse, blocks: Sequence[int]) -> Any:
        if not found.HasField("nixl"):
            raise SequenceError("the source does not use nixl; give it --kv-transport nixl too")
        async with asyncio.timeout(self._timeout_s):
            slot = await self._slots.get()
            read = asyncio.create_task(self._read(peer, found, blocks, slot))
            self._reads.add(read)
            read.add_done_callback(self._read_ended)
            return await asyncio.shield(read)

    def _read_ended(self, read: asyncio.Task[Any]) -> None:
        self._reads.discard(read)
        if not read.cancelled():
            read.exception()  # or asyncio would log it, if nobody waits any more

    async def _read(
        self, peer: Peer, found: kv_pb2.LocateResponse, blocks: Sequence[int], slot: Any
    ) -> Any:
        try:
            self._note_user(peer, found.nixl.name)
            handle = await self._on_thread(self._post, found, blocks, slot)
            poll_s = _FIRST_POLL_S
            while not await self._on_thread(self._has_arrived, handle):
                await asyncio.sleep(poll_s)
                poll_s = min(1.2 * poll_s, _LONGEST_POLL_S)
            return await self._on_thread(self._pool.copy, slot[: len(blocks)])
        except SequenceError:
            raise
        except Exception as error:  # what nixl raises has no common base class
            raise SequenceError(f"nixl could not read from the source ({error})") from None
        finally:
            self._slots.put_nowait(slot)

    def _post(self, found: kv_pb2.LocateResponse, blocks: Sequence[int], slot: Any) -> Any:
        agent, pool, source = self._agent, self._pool, found.nixl
        planes = 1 if found.on_host else pool.planes
        if not agent.check_remote_metadata(source.name):
            agent.add_remote_agent(source.agent)
        part_bytes, here = pool.block_bytes // planes, pool.extent(slot)
        parts = (np.array(blocks)[:, None] + np.arange(planes) * source.blocks).reshape(-1)
        there = Extent(source.address, 0, source.gpu if source.HasField("gpu") else None)
        local = self._descriptors(here, np.arange(len(parts)), part_bytes)
        remote = self._descriptors(there, parts, part_bytes)
        handle = agent.initialize_xfer("READ", local, remote, source.name)
        if agent.transfer(handle) == "ERR":
            raise SequenceError("nixl could not start a read from the source")
        return handle

    def _descriptors(self, extent: Extent, parts: NDArray[np.int64], part_bytes: int) -> Any:
        rows = np.empty((len(parts), 3), np.uint64)
        rows[:] = extent.address, part_bytes, extent.gpu or 0
        rows[:, 0] += (parts * part_bytes).astype(np.uint64)
        return self._agent.get_xfer_descs(rows, memory_kind(extent))

    def _has_arrived(self, handle: Any) -> bool:
        state = "ERR"
        try:
            state = str(self._agent.check_xfer_state(handle))
        finally:
            if state != "PROC":
                handle.release()
        if state == "ERR":
            raise SequenceError("nixl could not read from the source")
        return state == "DONE"

    def _note_user(self, peer: Peer, name: str) -> None:
        """The connection to an agent ends with the last of the peers that led to it."""
        users = self._users.setdefault(name, set())
        if peer not in users:
            users.add(peer)
            peer.on_close.append(lambda: self._drop_user(peer, name))

    def _drop_user(self, peer: Peer, name: str) -> None:
        self._users[name].remove(peer)
        if not self._users[name]:
            del self._users[name]
            self._thread.submit(self._disconnect, name)

    def _disconnect(self, name: str) -> None:
        with contextlib.suppress(Exception):  # nixl has done so itself after an error
            self._agent.remove_remote_agent(name)

    async def _on_thread(self, call: Callable[..., T], *arguments: object) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, call, *arguments)
