"""Gets a source's batches of events in order, and asks again for those that were dropped."""

import asyncio
import logging
from typing import Protocol

import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

from baton.adapter.dialects.event_sources import EventSource

log = logging.getLogger(__name__)

MAX_BATCH_BYTES = 64 * 2**20
MAX_QUEUED_BATCHES = 1000  # further ones wait in the server
CONNECT_WARNING_S = 10.0
REPLAY_TIMEOUT_S = 5.0
RECONNECT_S = 0.5
_PING_MS, _PING_TIMEOUT_MS = 5000, 30_000


class Listener(Protocol):
    async def begin(self, *, from_start: bool) -> None:
        """All earlier batches are void. `from_start`: the next is the engine's first."""

    async def apply(self, payload: bytes) -> None: ...


class Subscription:
    """An engine numbers its batches from 0."""

    def __init__(self, context: zmq.asyncio.Context, source: EventSource, listener: Listener):
        self._context, self._source, self._listener = context, source, listener
        self._next: int | None = None  # None until it is known where the engine stands

    async def run(self) -> None:
        """Each connection starts afresh, since it may be to an engine that has restarted."""
        try:
            while True:
                await self._follow_one_connection()
                log.warning("lost the KV events at %s", self._source.endpoint)
                self._next = None
                await self._listener.begin(from_start=False)
                await asyncio.sleep(RECONNECT_S)
        except zmq.ZMQError as error:
            log.warning("cannot follow the KV events at %r (%s)", self._source.endpoint, error)
            await self._listener.begin(from_start=False)

    async def _follow_one_connection(self) -> None:
        changes = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        with self._socket(zmq.SUB) as live, live.get_monitor_socket(changes) as monitor:
            try:
                live.subscribe(self._source.topic)
                live.connect(self._source.endpoint)
                await self._wait_until_connected(monitor)
                async with asyncio.TaskGroup() as tasks:
                    reading = tasks.create_task(self._read(live))
                    await monitor.recv_multipart()
                    reading.cancel()
            finally:
                live.disable_monitor()

    async def _wait_until_connected(self, monitor: zmq.asyncio.Socket) -> None:
        async def handshake() -> None:
            while await _change(monitor) != zmq.EVENT_HANDSHAKE_SUCCEEDED:
                pass

        try:
            async with asyncio.timeout(CONNECT_WARNING_S):
                await handshake()
        except TimeoutError:
            log.warning(
                "no KV events at %s yet, so the scheduler guesses what the server has cached; "
                "if they are elsewhere, set --kv-events",
                self._source.endpoint,
            )
            await handshake()
        log.info("following the KV events at %s", self._source.endpoint)

    async def _read(self, live: zmq.asyncio.Socket) -> None:
        await self._replay()
        last = -1
        while True:
            number, payload = _parse(await live.recv_multipart())
            if number is None:
                continue
            if number <= last:  # the engine has restarted behind a proxy
                self._next = None
            last = number
            if number > (self._next or 0):
                await self._replay()
            await self._deliver(number, payload)

    async def _replay(self) -> None:
        if not self._source.replay_endpoint:
            return
        try:
            # A new socket, so that no answer to an earlier question is taken for this one's.
            with self._socket(zmq.DEALER) as replay:
                replay.connect(self._source.replay_endpoint)
                await replay.send_multipart([b"", (self._next or 0).to_bytes(8)])
                while True:
                    async with asyncio.timeout(REPLAY_TIMEOUT_S):
                        frames = await replay.recv_multipart()
                    number, payload = _parse(frames)
                    if number is None:
                        break
                    await self._deliver(number, payload)
        except (TimeoutError, zmq.ZMQError):
            log.warning("no replay of KV events from %r", self._source.replay_endpoint)

    async def _deliver(self, number: int, payload: bytes) -> None:
        if self._next is not None and number < self._next:
            return  # it was replayed
        if number != self._next:
            if number:
                log.warning(
                    "missed %d batches of KV events, so the scheduler also guesses for a while",
                    number - (self._next or 0),
                )
            await self._listener.begin(from_start=number == 0)
        self._next = number + 1
        await self._listener.apply(payload)

    def _socket(self, kind: int) -> zmq.asyncio.Socket:
        socket = self._context.socket(kind)
        socket.linger, socket.ipv6 = 0, int("[" in self._source.endpoint)
        socket.rcvhwm, socket.maxmsgsize = MAX_QUEUED_BATCHES, MAX_BATCH_BYTES
        socket.heartbeat_ivl, socket.heartbeat_timeout = _PING_MS, _PING_TIMEOUT_MS
        return socket


async def _change(monitor: zmq.asyncio.Socket) -> int:
    return int(parse_monitor_message(await monitor.recv_multipart())["event"])


def _parse(frames: list[bytes]) -> tuple[int | None, bytes]:
    """A message ends with its number and its batch. A replay ends with the number -1."""
    if len(frames) < 2 or len(frames[-2]) != 8:
        return None, b""
    number = int.from_bytes(frames[-2], signed=True)
    return (None if number < 0 else number), frames[-1]
