"""The client for asyncio."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from typing import Any, Self, TypeVar, Unpack

import grpc
from grpc_health.v1 import health_pb2_grpc

from baton.channels import open_channel, real_error, stop_writing_at_end
from baton.client import calls
from baton.client.exchange import BaseStream, Exchange
from baton.client.request import Prompt, RequestOptions, build_message, build_start
from baton.client.results import Answer, BatonError, Piece
from baton.client.session import DEADLINE_GRACE_S, Session
from baton.tls import Tls
from baton.v1 import common_pb2, scheduler_pb2, scheduler_pb2_grpc

Request = TypeVar("Request")
Response = TypeVar("Response")


class AsyncStream(BaseStream):
    """One answer. Leaving a `with` block or a loop early, or dropping the stream, cancels it."""

    def __init__(self, session: Session, start: scheduler_pb2.Start) -> None:
        self._session = session
        self._loop = asyncio.get_running_loop()
        self._news = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        super().__init__(Exchange(start, time.monotonic(), self._news.set))
        session.submit(self._exchange)
        if start.timeout_ms:
            delay_s = start.timeout_ms / 1000 + DEADLINE_GRACE_S
            self._timer = self._loop.call_later(delay_s, session.expire, self._exchange)

    async def accepted(self) -> None:
        """Waits until a scheduler has accepted the request, and raises if it was refused."""
        while not self._exchange.accepted and self._exchange.outcome is None:
            await self._wait()
        if not self._exchange.accepted:
            self._exchange.result()

    async def read(self) -> Piece | None:
        """Waits for the next piece. None: the answer is complete."""
        while (piece := self._session.take(self._exchange)) is None:
            if self._exchange.outcome is not None:
                self._exchange.result()
                return None
            await self._wait()
        return piece

    async def result(self) -> Answer:
        """Reads to the end and returns the whole answer, with the pieces already read."""
        async for _ in self:
            pass
        return self._exchange.result()

    def cancel(self) -> None:
        self._session.cancel(self._exchange)

    async def _wait(self) -> None:
        self._news.clear()
        await self._news.wait()

    async def __aiter__(self) -> AsyncIterator[Piece]:
        try:
            while piece := await self.read():
                yield piece
        finally:
            self.cancel()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.cancel()

    def __del__(self) -> None:
        # The collector may run on any thread.
        if self._loop.is_closed():
            return
        if self._timer:
            self._loop.call_soon_threadsafe(self._timer.cancel)
        if self._exchange.outcome is None:
            self._loop.call_soon_threadsafe(self._session.cancel, self._exchange)


class AsyncClient:
    """A connection to a scheduler. Make it inside the event loop that will use it.

    `credit_tokens` is how far an answer may run ahead of its reader, with 0 for no limit.
    A request waits `connect_timeout_s` for a scheduler that has never answered, and
    `resume_timeout_s` for one that went away.
    """

    def __init__(
        self,
        address: str = calls.DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        tls: Tls | None = None,
        credit_tokens: int = 1024,
        connect_timeout_s: float = 1.0,
        resume_timeout_s: float = 60.0,
    ) -> None:
        self.address = address
        self._metadata = calls.key_metadata(api_key)
        self._certificates = calls.load_certificates(tls)
        self._work = asyncio.Event()
        self._session = Session(
            credit_tokens=credit_tokens,
            connect_timeout_s=connect_timeout_s,
            resume_timeout_s=resume_timeout_s,
            wake=self._work.set,
        )
        loop = asyncio.get_running_loop()
        self._channel = open_channel(address, self._certificates, calls.OPTIONS)
        self._stub = scheduler_pb2_grpc.SchedulerServiceStub(self._channel)
        self._health: Any = health_pb2_grpc.HealthStub(self._channel)  # its type lists no methods
        self._driver = loop.create_task(self._drive())

    def generate(
        self, prompt: Prompt | None = None, **options: Unpack[RequestOptions]
    ) -> AsyncStream:
        """Starts a request from text, token ids, `messages` or `passthrough`. Returns at once."""
        return AsyncStream(self._session, build_start(prompt, options))

    async def cancel(self, request_id: str, *, tenant: str = "", timeout_s: float = 10) -> None:
        """Cancels a live request, whichever client started it."""
        request = build_message(scheduler_pb2.CancelRequest, request_id=request_id, tenant=tenant)
        await self._call(self._stub.Cancel, request, timeout_s)

    async def set_priority(
        self, request_id: str, priority: int, *, tenant: str = "", timeout_s: float = 10
    ) -> None:
        request = build_message(
            scheduler_pb2.SetPriorityRequest,
            request_id=request_id,
            tenant=tenant,
            priority=priority,
        )
        await self._call(self._stub.SetPriority, request, timeout_s)
        self._session.reprioritize(request)

    async def list_models(
        self, *, api_key: str | None = None, timeout_s: float = 10
    ) -> list[scheduler_pb2.ModelOffer]:
        """The models, and what each can be asked for. `api_key` takes the place of the client's."""
        request = scheduler_pb2.ListModelsRequest()
        return list((await self._call(self._stub.ListModels, request, timeout_s, api_key)).models)

    async def cluster(
        self, max_requests: int = 0, *, timeout_s: float = 10
    ) -> scheduler_pb2.GetClusterResponse:
        """The models, their workers, and up to `max_requests` live requests of each."""
        request = build_message(scheduler_pb2.GetClusterRequest, max_requests=max_requests)
        return await self._call(self._stub.GetCluster, request, timeout_s)

    async def steps(self, worker: str, *, timeout_s: float = 10) -> list[common_pb2.StepSample]:
        """A worker's latest steps, oldest first."""
        request = build_message(scheduler_pb2.ListStepsRequest, worker=worker)
        return list((await self._call(self._stub.ListSteps, request, timeout_s)).steps)

    async def drain(self, worker: str, *, timeout_s: float | None = None) -> None:
        """Moves a worker's sequences away, and returns once it is empty."""
        request = build_message(scheduler_pb2.DrainWorkerRequest, worker=worker)
        await self._call(self._stub.DrainWorker, request, timeout_s)

    async def is_ready(self, *, timeout_s: float = 10) -> bool:
        """What the scheduler's /readyz says, and False if it does not answer. It needs no key."""
        try:
            return calls.is_serving(
                await self._call(self._health.Check, calls.READY_CHECK, timeout_s)
            )
        except BatonError:
            return False

    async def wait_ready(self, model: str = "", *, timeout_s: float = 60) -> None:
        """Waits until the scheduler is up and can serve the model or, with none named, any."""
        deadline_s = time.monotonic() + timeout_s
        while True:
            try:
                reason = await self._why_not_ready(model, calls.ready_call_s(deadline_s))
                if reason is None:
                    return
            except BatonError as error:
                reason = calls.still_starting(error)
            if time.monotonic() >= deadline_s:
                raise calls.not_ready(reason, timeout_s)
            await asyncio.sleep(calls.READY_POLL_S)

    async def close(self) -> None:
        """Cancels the open requests and closes the connection."""
        self._session.close()
        self._driver.cancel()
        await asyncio.wait([self._driver])
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _why_not_ready(self, model: str, timeout_s: float) -> str | None:
        try:
            return calls.why_not_ready(await self.cluster(timeout_s=timeout_s), model)
        except BatonError as error:
            if error.code is not grpc.StatusCode.PERMISSION_DENIED:
                raise
        health = await self._call(self._health.Check, calls.health_check(model), timeout_s)
        return calls.why_not_serving(health, model)

    async def _call(
        self,
        method: "grpc.aio.UnaryUnaryMultiCallable[Request, Response]",
        request: Request,
        timeout_s: float | None,
        api_key: str | None = None,
    ) -> Response:
        self._session.check_open()
        metadata = calls.key_metadata(api_key) or self._metadata
        try:
            response = await method(request, timeout=timeout_s, metadata=metadata)
        except grpc.RpcError as error:
            raise calls.call_error(error, self.address, self._certificates) from None
        self._session.reached = True
        return response

    async def _drive(self) -> None:
        while True:
            while (wait_s := self._session.dial_in_s(time.monotonic())) != 0:
                await self._wait_for_work(wait_s)
            self._session.call_ended(await self._carry(), time.monotonic())

    async def _carry(self) -> BatonError:
        """Runs one GenerateMany call, and returns why it ended."""
        call = self._stub.GenerateMany(metadata=self._metadata)
        writer = asyncio.create_task(self._write(call))
        stop_writing_at_end(call, writer)
        try:
            async for response in call:
                self._session.receive(response, time.monotonic())
        except grpc.aio.AioRpcError as error:
            return calls.stream_error(
                await real_error(call, error), self.address, self._certificates
            )
        finally:
            writer.cancel()
            call.cancel()
        return calls.unreachable(self.address, "it ended the stream")

    async def _write(self, call: "grpc.aio.StreamStreamCall[Any, Any]") -> None:
        # A write fails only when the call has, and the reading side reports that.
        with contextlib.suppress(grpc.RpcError, asyncio.InvalidStateError):
            while True:
                if commands := self._session.commands(time.monotonic()):
                    await call.write(commands)
                else:
                    await self._wait_for_work(self._session.retry_in_s(time.monotonic()))

    async def _wait_for_work(self, wait_s: float | None) -> None:
        self._work.clear()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(wait_s):
                await self._work.wait()
