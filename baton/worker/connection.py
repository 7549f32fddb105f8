"""The worker's stream to the scheduler: attaching, heartbeats, draining and attaching again."""

import asyncio
import contextlib
import logging
import random
import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

import grpc

from baton.errors import StartupError
from baton.net.channels import (
    open_channel,
    real_error,
    short_cause,
    stop_writing_at_end,
    tls_advice,
    tls_fault,
)
from baton.net.keys import bearer, check_key
from baton.net.tls import Certificates, Tls
from baton.v1 import worker_pb2 as pb
from baton.v1.worker_pb2_grpc import WorkerServiceStub

log = logging.getLogger(__name__)

_FIRST_BACKOFF_S = 0.05
_MAX_BACKOFF_S = 1.0
# A cluster's parts start and stop at about the same time, so a short absence needs no warning.
_QUIET_S = 5.0

_REFUSALS = (
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.UNAUTHENTICATED,
    grpc.StatusCode.PERMISSION_DENIED,
)


Send = Callable[[pb.Report], None]
Key = str | Callable[[], str | None] | None


class SchedulerEndpoint(NamedTuple):
    """A scheduler, and what to present to it."""

    address: str
    certificates: Certificates | None
    key: Callable[[], str | None]

    @classmethod
    def of(cls, address: str, tls: Tls | None, key: Key) -> "SchedulerEndpoint":
        if isinstance(key, str):
            check_key(key, "key")
        certificates = Certificates(tls) if tls else None
        return cls(address, certificates, key if callable(key) else lambda: key)


class OrderHandler(Protocol):
    """What takes a connection's orders. Its methods are called on the network loop."""

    @property
    def tokenizer(self) -> pb.Tokenizer | None: ...

    async def begin_epoch(self, send: Send) -> pb.Hello:
        """Ends the last epoch. Reports of the new one go to `send`, from any thread."""

    def welcome(self, welcome: pb.Welcome) -> None:
        """The epoch has opened."""

    def deliver(self, orders: pb.Orders) -> None: ...


class Connection:
    def __init__(self, target: SchedulerEndpoint, handler: OrderHandler) -> None:
        self._target = target
        self._handler = handler
        self._stream: _Stream | None = None
        self.leaving = False  # it has asked to be drained, so it will not come back

    @property
    def welcomed(self) -> bool:
        return self._stream is not None and self._stream.welcomed

    def leave(self) -> bool:
        """Asks to be drained. False: the worker is not attached, so it has nothing to hand over."""
        if self._stream is None or not self._stream.welcomed:
            return False
        self.leaving = True
        self._stream.outbox.put_nowait(pb.AttachRequest(leaving=pb.Leaving()))
        return True

    async def run(self) -> None:
        """Stays attached until drained. Raises StartupError if the scheduler turns it away."""
        backoff_s, logged_cause, has_joined = 0.0, "", False
        alone_since_s = time.monotonic()
        while True:
            self._stream = stream = _Stream(self._target, self._handler, has_joined)
            hello = await self._handler.begin_epoch(stream.send)
            await asyncio.sleep(backoff_s * random.uniform(0.5, 1))
            started = time.monotonic()
            cause = await stream.run(hello)
            if cause is None or self.leaving:
                log.info("drained" if cause is None else "stopping, as the scheduler has gone too")
                return
            if stream.welcomed:
                has_joined, logged_cause, alone_since_s = True, "", time.monotonic()
            if stream.unavailable and time.monotonic() - alone_since_s < _QUIET_S:
                log.debug("no scheduler at %s (%s)", self._target.address, cause)
            elif cause != logged_cause:
                logged_cause = cause
                self._log_absence(cause, has_joined)
            # A stream that is cut at once counts as a failure, or a fault would repeat at speed.
            if stream.welcomed and time.monotonic() - started > _MAX_BACKOFF_S:
                backoff_s = 0.0
            backoff_s = min(2 * backoff_s or _FIRST_BACKOFF_S, _MAX_BACKOFF_S)

    def _log_absence(self, cause: str, has_joined: bool) -> None:
        if has_joined:
            log.warning("lost the scheduler at %s (%s)", self._target.address, cause)
        else:
            log.info("waiting for the scheduler at %s (%s)", self._target.address, cause)


class _Stream:
    """One call of Attach. It has its own outbox, so no report can stray into another epoch."""

    def __init__(self, target: SchedulerEndpoint, handler: OrderHandler, has_joined: bool) -> None:
        self.welcomed = False
        self.unavailable = False
        # No limit is needed: steps stop when their grants and batches run out.
        self.outbox: asyncio.Queue[pb.AttachRequest] = asyncio.Queue()
        self._scheduler, self._certificates, self._key = target
        self._early: list[pb.AttachRequest] = []  # reports that must wait for the Welcome
        self._has_joined = has_joined
        self._handler = handler
        self._heartbeat_s: float | None = None
        self._loop = asyncio.get_running_loop()

    def send(self, report: pb.Report) -> None:
        with contextlib.suppress(RuntimeError):  # the loop closed while the last step ran
            self._loop.call_soon_threadsafe(self._post, pb.AttachRequest(report=report))

    def _post(self, report: pb.AttachRequest) -> None:
        if self.welcomed:
            self.outbox.put_nowait(report)
        else:
            self._early.append(report)

    async def run(self, hello: pb.Hello) -> str | None:
        """Returns why the stream was lost, or None when the worker has been drained."""
        self.outbox.put_nowait(pb.AttachRequest(hello=hello))
        async with open_channel(self._scheduler, self._certificates) as channel:
            call = WorkerServiceStub(channel).Attach(metadata=bearer(self._key()))
            writer = asyncio.create_task(self._write(call))
            stop_writing_at_end(call, writer)
            try:
                async for response in call:
                    if response.HasField("drained"):
                        return None
                    self._handle(response, hello)
            except grpc.aio.AioRpcError as error:
                real = await real_error(call, error)
                return self._cause_of(real.code(), real.details() or "")
            finally:
                writer.cancel()
        return "it closed the stream"

    def _handle(self, response: pb.AttachResponse, hello: pb.Hello) -> None:
        match response.WhichOneof("message"):
            case "orders":
                self._handler.deliver(response.orders)
            case "tokenizer_wanted":
                tokenizer = self._handler.tokenizer or pb.Tokenizer()
                self.outbox.put_nowait(pb.AttachRequest(tokenizer=tokenizer))
            case "welcome":
                self.welcomed = True
                self._handler.welcome(response.welcome)
                # Half the interval leaves room for a late timer.
                self._heartbeat_s = max((response.welcome.heartbeat_ms or 1000) / 2000, 0.001)
                for report in self._early or [pb.AttachRequest(report=pb.Report())]:
                    self.outbox.put_nowait(report)  # any one starts the timer
                self._early.clear()
                log.info("%s joined the scheduler at %s", hello.name, self._scheduler)

    async def _write(
        self, call: "grpc.aio.StreamStreamCall[pb.AttachRequest, pb.AttachResponse]"
    ) -> None:
        # The reader sees the same end of the stream, and deals with it.
        with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            while True:
                await call.write(await self._next_message())

    async def _next_message(self) -> pb.AttachRequest:
        try:
            async with asyncio.timeout(self._heartbeat_s):
                return await self.outbox.get()
        except TimeoutError:
            return pb.AttachRequest(report=pb.Report())

    def _cause_of(self, code: grpc.StatusCode, details: str) -> str:
        details = "".join(c if c.isprintable() else " " for c in details)
        cause = f"{code.name}: {details[:500]}"
        if code == grpc.StatusCode.ALREADY_EXISTS:
            raise StartupError(f"a newer worker took this one's name; give each its own ({cause})")
        if code in _REFUSALS and not self.welcomed:
            raise StartupError(f"the scheduler at {self._scheduler} refused this worker: {cause}")
        if code != grpc.StatusCode.UNAVAILABLE:
            return cause
        self.unavailable = True
        # Once it has worked, a bad handshake is more likely a rotation that is under way.
        if not self._has_joined and (fault := tls_fault(details)):
            raise StartupError(f"cannot connect to the scheduler at {self._scheduler}: {fault}")
        return tls_advice(details, self._certificates) or short_cause(details)[:500]
