"""The arguments and the calls of both clients, written once."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Generic, TypeVar, Unpack, cast

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from baton.client import calls
from baton.client.blocking import Blocking, SyncOrAsync
from baton.client.multiplexer import Multiplexer
from baton.client.request import Prompt, RequestOptions, build_message, build_start
from baton.client.results import BatonError
from baton.net.tls import Tls
from baton.v1 import common_pb2, scheduler_pb2, scheduler_pb2_grpc

StreamT = TypeVar("StreamT")

_SERVICE = "baton.v1.SchedulerService"
_READY_POLL_S = 0.05
_STILL_STARTING = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)


class BaseClient(ABC, Generic[StreamT]):
    _lock: AbstractContextManager[object] = nullcontext()  # of the multiplexer, among threads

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
        """`credit_tokens` is how far an answer may run ahead of its reader, with 0 for no limit.

        A request waits `connect_timeout_s` for a scheduler that has never answered, and
        `resume_timeout_s` for one that went away.
        """
        self.address = address
        self._metadata = calls.key_metadata(api_key)
        self._certificates = calls.load_certificates(tls)
        self._multiplexer = Multiplexer(
            credit_tokens=credit_tokens,
            connect_timeout_s=connect_timeout_s,
            resume_timeout_s=resume_timeout_s,
            wake=self._make_waker(),
        )
        channel = self._connect()
        # Any, because their types say either that every call blocks or that none does.
        self._stub: Any = scheduler_pb2_grpc.SchedulerServiceStub(channel)
        self._health: Any = health_pb2_grpc.HealthStub(channel)

    def generate(self, prompt: Prompt | None = None, **options: Unpack[RequestOptions]) -> StreamT:
        """Starts a request from text, token ids, `messages` or `passthrough`. Returns at once."""
        return self._open_stream(build_start(prompt, options))

    @SyncOrAsync
    async def cancel(self, request_id: str, *, tenant: str = "", timeout_s: float = 10) -> None:
        """Cancels a live request, whichever client started it."""
        request = build_message(scheduler_pb2.CancelRequest, request_id=request_id, tenant=tenant)
        await self._call(self._stub.Cancel, request, timeout_s)

    @SyncOrAsync
    async def set_priority(
        self, request_id: str, priority: int, *, tenant: str = "", timeout_s: float = 10
    ) -> None:
        """Changes a live request's priority."""
        fields = {"request_id": request_id, "tenant": tenant, "priority": priority}
        request = build_message(scheduler_pb2.SetPriorityRequest, **fields)
        await self._call(self._stub.SetPriority, request, timeout_s)
        with self._lock:
            self._multiplexer.reprioritize(request)

    @SyncOrAsync
    async def end_session(
        self,
        session_id: str,
        *,
        tenant: str = "",
        api_key: str | None = None,
        timeout_s: float = 10,
    ) -> None:
        """Says that a session will have no more turns, so that its KV is evicted first."""
        fields = {"session_id": session_id, "tenant": tenant}
        request = build_message(scheduler_pb2.EndSessionRequest, **fields)
        await self._call(self._stub.EndSession, request, timeout_s, api_key)

    @SyncOrAsync
    async def issue_batch_token(
        self,
        batch_id: str,
        priority: int,
        *,
        tenant: str = "",
        api_key: str | None = None,
        timeout_s: float = 10,
    ) -> scheduler_pb2.IssueBatchTokenResponse:
        """A token that stands for the key in that batch's requests, and the tenant it is for."""
        fields = {"batch_id": batch_id, "tenant": tenant, "priority": priority}
        request = build_message(scheduler_pb2.IssueBatchTokenRequest, **fields)
        response = await self._call(self._stub.IssueBatchToken, request, timeout_s, api_key)
        return cast(scheduler_pb2.IssueBatchTokenResponse, response)

    @SyncOrAsync
    async def list_models(
        self, *, api_key: str | None = None, timeout_s: float = 10
    ) -> list[scheduler_pb2.ModelOffer]:
        """The models, and what each can be asked for. `api_key` takes the place of the client's."""
        request = scheduler_pb2.ListModelsRequest()
        return list((await self._call(self._stub.ListModels, request, timeout_s, api_key)).models)

    @SyncOrAsync
    async def list_offers(
        self, *, tenant: str = "", api_key: str | None = None, timeout_s: float = 10
    ) -> scheduler_pb2.ListModelsResponse:
        """The models, and how requests with this key that claim this tenant are treated."""
        request = build_message(scheduler_pb2.ListModelsRequest, tenant=tenant)
        response = await self._call(self._stub.ListModels, request, timeout_s, api_key)
        return cast(scheduler_pb2.ListModelsResponse, response)

    @SyncOrAsync
    async def get_tokenizer(
        self, model: str = "", *, api_key: str | None = None, timeout_s: float = 60
    ) -> scheduler_pb2.GetTokenizerResponse:
        """What a front end needs for the model's text."""
        request = build_message(scheduler_pb2.GetTokenizerRequest, model=model)
        response = await self._call(self._stub.GetTokenizer, request, timeout_s, api_key)
        return cast(scheduler_pb2.GetTokenizerResponse, response)

    @SyncOrAsync
    async def get_load(
        self,
        model: str = "",
        priority: int | None = None,
        *,
        api_key: str | None = None,
        timeout_s: float = 10,
    ) -> scheduler_pb2.GetLoadResponse:
        """What a new request of that model and priority would find."""
        request = build_message(scheduler_pb2.GetLoadRequest, model=model, priority=priority)
        response = await self._call(self._stub.GetLoad, request, timeout_s, api_key)
        return cast(scheduler_pb2.GetLoadResponse, response)

    @SyncOrAsync
    async def cluster(
        self, max_requests: int = 0, *, timeout_s: float = 10
    ) -> scheduler_pb2.GetClusterResponse:
        """The models, their workers, and up to `max_requests` live requests of each."""
        request = build_message(scheduler_pb2.GetClusterRequest, max_requests=max_requests)
        response = await self._call(self._stub.GetCluster, request, timeout_s)
        return cast(scheduler_pb2.GetClusterResponse, response)

    @SyncOrAsync
    async def steps(self, worker: str, *, timeout_s: float = 10) -> list[common_pb2.StepSample]:
        """A worker's latest steps, oldest first."""
        request = build_message(scheduler_pb2.ListStepsRequest, worker=worker)
        return list((await self._call(self._stub.ListSteps, request, timeout_s)).steps)

    @SyncOrAsync
    async def drain(self, worker: str, *, timeout_s: float | None = None) -> None:
        """Moves a worker's sequences away, and returns once it is empty."""
        request = build_message(scheduler_pb2.DrainWorkerRequest, worker=worker)
        await self._call(self._stub.DrainWorker, request, timeout_s)

    @SyncOrAsync
    async def is_ready(self, *, timeout_s: float = 10) -> bool:
        """What the scheduler's /readyz says, and False if it does not answer. It needs no key."""
        try:
            return await self._is_serving(_SERVICE, timeout_s)
        except BatonError:
            return False

    @SyncOrAsync
    async def wait_ready(self, model: str = "", *, timeout_s: float = 60) -> None:
        """Waits until the scheduler is up and can serve the model or, with none named, any."""
        deadline_s = time.monotonic() + timeout_s
        while True:
            # Even the last call gets time to be answered.
            call_timeout_s = min(max(deadline_s - time.monotonic(), 1.0), 10.0)
            try:
                if await self._can_serve(model, call_timeout_s):
                    return
                reason = f"the workers of {repr(model) if model else 'any model'} have not joined"
            except BatonError as error:
                if error.code not in _STILL_STARTING:
                    raise
                reason = error.message
            if time.monotonic() >= deadline_s:
                message = f"not ready after {timeout_s:g} s: {reason}"
                raise BatonError(grpc.StatusCode.DEADLINE_EXCEEDED, message)
            await self._sleep(_READY_POLL_S)

    async def _can_serve(self, model: str, timeout_s: float) -> bool:
        request = scheduler_pb2.GetClusterRequest()
        try:
            cluster = await self._call(self._stub.GetCluster, request, timeout_s)
        except BatonError as error:
            if error.code is not grpc.StatusCode.PERMISSION_DENIED:
                raise
            # A key that may not read the cluster may still ask about one model.
            return await self._is_serving(f"{_SERVICE}/{model}", timeout_s)
        return any(m.ready for m in cluster.models if not model or model in (m.name, *m.aliases))

    async def _is_serving(self, service: str, timeout_s: float) -> bool:
        request = health_pb2.HealthCheckRequest(service=service)
        health = await self._call(self._health.Check, request, timeout_s)
        return bool(health.status == health.SERVING)

    async def _call(
        self, method: Any, request: object, timeout_s: float | None, api_key: str | None = None
    ) -> Any:
        self._multiplexer.check_open()
        metadata = calls.key_metadata(api_key) or self._metadata
        try:
            call = method(request, timeout=timeout_s, metadata=metadata)
            response = call if isinstance(self, Blocking) else await call
        except grpc.RpcError as error:
            raise calls.call_error(error, self.address, self._certificates) from None
        except asyncio.CancelledError:
            # Closing the channel cancels its calls, which must not pass for the task's own end.
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise calls.unreachable(self.address, "the client was closed") from None
        self._multiplexer.has_connected = True
        return response

    @abstractmethod
    def _make_waker(self) -> Callable[[], None]:
        """Returns what tells the driver that there is something to send."""

    @abstractmethod
    def _connect(self) -> Any:
        """Starts the driver, which carries the multiplexer's messages, and returns the channel."""

    @abstractmethod
    def _open_stream(self, start: scheduler_pb2.Start) -> StreamT: ...

    @abstractmethod
    async def _sleep(self, seconds: float) -> None: ...
