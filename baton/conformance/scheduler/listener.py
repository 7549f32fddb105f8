"""The port that a worker takes for a scheduler's, and for another worker's."""

import asyncio
import contextlib
import socket
import time
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

import grpc
from google.protobuf.message import DecodeError

from baton.conformance.scheduler.kv_source import KvSource
from baton.net.channels import SERVER_OPTIONS, join_address
from baton.net.listening import listen_grpc
from baton.v1 import worker_pb2 as pb
from baton.v1.kv_pb2_grpc import add_KvServiceServicer_to_server
from baton.v1.worker_pb2_grpc import WorkerServiceServicer, add_WorkerServiceServicer_to_server

_MAX_UNREAD_MESSAGES = 1024

_Context = grpc.aio.ServicerContext[Any, Any]


class Received(NamedTuple):
    message: pb.AttachRequest
    at_s: float


class Stream:
    """One call of Attach."""

    def __init__(self) -> None:
        self.inbox: asyncio.Queue[Received] = asyncio.Queue(_MAX_UNREAD_MESSAGES)
        self.ended = ""  # how, once it has
        self._outbox: asyncio.Queue[pb.AttachResponse | grpc.StatusCode] = asyncio.Queue()

    @property
    def exhausted(self) -> bool:
        return bool(self.ended) and self.inbox.empty()

    def send(self, message: pb.AttachResponse) -> None:
        self._outbox.put_nowait(message)

    def end(self, code: grpc.StatusCode, how: str = "was cut off") -> None:
        self.ended = self.ended or how
        self._outbox.put_nowait(code)

    async def serve(self, context: _Context) -> None:
        reader = asyncio.create_task(self._read(context))
        try:
            while isinstance(item := await self._outbox.get(), pb.AttachResponse):
                await context.write(item)
            context.set_code(item)
            context.set_details("baton conformance ended the stream")
        except grpc.aio.InternalError:
            pass  # a write met the stream's end
        finally:
            self.ended = self.ended or "closed the stream"
            reader.cancel()

    async def _read(self, context: _Context) -> None:
        try:
            while (message := await context.read()) is not grpc.aio.EOF:
                await self.inbox.put(Received(message, time.monotonic()))
        except DecodeError:
            self.end(grpc.StatusCode.INVALID_ARGUMENT, "sent bytes that are no AttachRequest")
        except grpc.aio.BaseError:
            pass
        self.end(grpc.StatusCode.OK, "closed the stream")


class Listener(WorkerServiceServicer):
    def __init__(self, address: str) -> None:
        self.address = address
        self.source = KvSource()
        self._waiting: Stream | None = None

    def take(self) -> Stream | None:
        """The stream that was opened since the last call, if any."""
        stream, self._waiting = self._waiting, None
        return stream

    async def Attach(  # type: ignore[override]  # it writes to the context, and yields nothing
        self, _: AsyncIterator[pb.AttachRequest], context: _Context
    ) -> None:
        if self._waiting and not self._waiting.ended:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "one worker is checked at a time")
        self._waiting = Stream()
        await self._waiting.serve(context)


@contextlib.asynccontextmanager
async def listen(host: str, port: int) -> AsyncIterator[Listener]:
    server = grpc.aio.server(options=SERVER_OPTIONS)
    port = listen_grpc(server, host, port)
    reachable = socket.gethostname() if host in ("0.0.0.0", "::") else host
    listener = Listener(join_address(reachable, port))
    add_WorkerServiceServicer_to_server(listener, server)
    add_KvServiceServicer_to_server(listener.source, server)
    await server.start()
    try:
        yield listener
    finally:
        await server.stop(None)
