"""The blocking client.

It uses gRPC's threaded API and no event loop, because grpc.aio supports only one loop a process.
"""

import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, Self, TypeVar, Unpack

import grpc
from grpc_health.v1 import health_pb2_grpc

from baton.channels import open_blocking_channel
from baton.client import calls
from baton.client.exchange import BaseStream, Exchange
from baton.client.request import Prompt, RequestOptions, build_message, build_start
from baton.client.results import Answer, BatonError, Piece
from baton.client.session import DEADLINE_GRACE_S, Session
from baton.tls import Tls
from baton.v1 import common_pb2, scheduler_pb2, scheduler_pb2_grpc

Request = TypeVar("Request")
Response = TypeVar("Response")


class Stream(BaseStream):
    """One answer. Leaving a `with` block or a loop early, or dropping the stream, cancels it."""

    def __init__(
        self, session: Session, lock: "threading.RLock", start: scheduler_pb2.Start
    ) -> None:
        self._session = session
        self._news = threading.Condition(lock)
        super().__init__(Exchange(start, time.monotonic(), self._news.notify_all))
        with self._news:
            session.submit(self._exchange)

    def accepted(self) -> None:
        """Waits until a scheduler has accepted the request, and raises if it was refused."""
        with self._news:
            while not self._exchange.accepted and self._exchange.outcome is None:
                self._wait()
        if not self._exchange.accepted:
            self._exchange.result()

    def read(self) -> Piece | None:
        """Waits for the next piece. None: the answer is complete."""
        with self._news:
            while (piece := self._session.take(self._exchange)) is None:
                if self._exchange.outcome is not None:
                    self._exchange.result()
                    return None
                self._wait()
        return piece

    def result(self) -> Answer:
        """Reads to the end and returns the whole answer, with the pieces already read."""
        for _ in self:
            pass
        return self._exchange.result()

    def cancel(self) -> None:
        with self._news:
            self._session.cancel(self._exchange)

    def _wait(self) -> None:
        left_s = self._exchange.deadline_s + DEADLINE_GRACE_S - time.monotonic()
        if left_s > 0:
            self._news.wait(min(left_s, 3600))
        else:
            self._session.expire(self._exchange)

    def __iter__(self) -> Iterator[Piece]:
        try:
            while piece := self.read():
                yield piece
        finally:
            self.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def __del__(self) -> None:
        # At exit the lock may be held by a thread that will never run again.
        if self._exchange.outcome is None and not sys.is_finalizing():
            self.cancel()


class Client:
    """A connection to a scheduler, which any number of threads may share.

    It takes the same arguments as AsyncClient, and has the same methods.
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
        # Reentrant, because the collector may drop a stream on a thread that holds it.
        self._lock = threading.RLock()
        self._work = threading.Condition(self._lock)
        self._session = Session(
            credit_tokens=credit_tokens,
            connect_timeout_s=connect_timeout_s,
            resume_timeout_s=resume_timeout_s,
            wake=self._work.notify_all,
        )
        self._channel = open_blocking_channel(address, self._certificates, calls.OPTIONS)
        self._stub = scheduler_pb2_grpc.SchedulerServiceStub(self._channel)
        self._health: Any = health_pb2_grpc.HealthStub(self._channel)  # its type lists no methods
        self._driver = threading.Thread(target=self._drive, name="baton-client", daemon=True)
        self._driver.start()

    def generate(self, prompt: Prompt | None = None, **options: Unpack[RequestOptions]) -> Stream:
        """Starts a request from text, token ids, `messages` or `passthrough`. Returns at once."""
        return Stream(self._session, self._lock, build_start(prompt, options))

    def cancel(self, request_id: str, *, tenant: str = "", timeout_s: float = 10) -> None:
        """Cancels a live request, whichever client started it."""
        request = build_message(scheduler_pb2.CancelRequest, request_id=request_id, tenant=tenant)
        self._call(self._stub.Cancel, request, timeout_s)

    def set_priority(
        self, request_id: str, priority: int, *, tenant: str = "", timeout_s: float = 10
    ) -> None:
        request = build_message(
            scheduler_pb2.SetPriorityRequest,
            request_id=request_id,
            tenant=tenant,
            priority=priority,
        )
        self._call(self._stub.SetPriority, request, timeout_s)
        with self._lock:
            self._session.reprioritize(request)

    def list_models(
        self, *, api_key: str | None = None, timeout_s: float = 10
    ) -> list[scheduler_pb2.ModelOffer]:
        """The models, and what each can be asked for. `api_key` takes the place of the client's."""
        request = scheduler_pb2.ListModelsRequest()
        return list((self._call(self._stub.ListModels, request, timeout_s, api_key)).models)

    def cluster(
        self, max_requests: int = 0, *, timeout_s: float = 10
    ) -> scheduler_pb2.GetClusterResponse:
        """The models, their workers, and up to `max_requests` live requests of each."""
        request = build_message(scheduler_pb2.GetClusterRequest, max_requests=max_requests)
        return self._call(self._stub.GetCluster, request, timeout_s)

    def steps(self, worker: str, *, timeout_s: float = 10) -> list[common_pb2.StepSample]:
        """A worker's latest steps, oldest first."""
        request = build_message(scheduler_pb2.ListStepsRequest, worker=worker)
        return list(self._call(self._stub.ListSteps, request, timeout_s).steps)

    def drain(self, worker: str, *, timeout_s: float | None = None) -> None:
        """Moves a worker's sequences away, and returns once it is empty."""
        request = build_message(scheduler_pb2.DrainWorkerRequest, worker=worker)
        self._call(self._stub.DrainWorker, request, timeout_s)

    def is_ready(self, *, timeout_s: float = 10) -> bool:
        """What the scheduler's /readyz says, and False if it does not answer. It needs no key."""
        try:
            return calls.is_serving(self._call(self._health.Check, calls.READY_CHECK, timeout_s))
        except BatonError:
            return False

    def wait_ready(self, model: str = "", *, timeout_s: float = 60) -> None:
        """Waits until the scheduler is up and can serve the model or, with none named, any."""
        deadline_s = time.monotonic() + timeout_s
        while True:
            try:
                reason = self._why_not_ready(model, calls.ready_call_s(deadline_s))
                if reason is None:
                    return
            except BatonError as error:
                reason = calls.still_starting(error)
            if time.monotonic() >= deadline_s:
                raise calls.not_ready(reason, timeout_s)
            time.sleep(calls.READY_POLL_S)

    def close(self) -> None:
        """Cancels the open requests and closes the connection."""
        with self._lock:
            self._session.close()
        self._channel.close()
        self._driver.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _why_not_ready(self, model: str, timeout_s: float) -> str | None:
        try:
            return calls.why_not_ready(self.cluster(timeout_s=timeout_s), model)
        except BatonError as error:
            if error.code is not grpc.StatusCode.PERMISSION_DENIED:
                raise
        health = self._call(self._health.Check, calls.health_check(model), timeout_s)
        return calls.why_not_serving(health, model)

    def _call(
        self,
        method: "grpc.UnaryUnaryMultiCallable[Request, Response]",
        request: Request,
        timeout_s: float | None,
        api_key: str | None = None,
    ) -> Response:
        self._session.check_open()
        metadata = calls.key_metadata(api_key) or self._metadata
        try:
            response = method(request, timeout=timeout_s, metadata=metadata)
        except grpc.RpcError as error:
            raise calls.call_error(error, self.address, self._certificates) from None
        self._session.reached = True
        return response

    def _drive(self) -> None:
        while True:
            ended = threading.Event()
            with self._lock:
                while not self._session.closed:
                    if (wait_s := self._session.dial_in_s(time.monotonic())) == 0:
                        break
                    self._work.wait(wait_s)
                else:
                    return
                call = self._stub.GenerateMany(self._commands(ended), metadata=self._metadata)
            error = self._read(call)
            with self._lock:
                ended.set()
                self._work.notify_all()
                self._session.call_ended(error, time.monotonic())

    def _read(self, call: Iterator[scheduler_pb2.GenerateManyResponse]) -> BatonError:
        """Reads one GenerateMany call, and returns why it ended."""
        try:
            for response in call:
                with self._lock:
                    self._session.receive(response, time.monotonic())
        except grpc.RpcError as error:
            return calls.stream_error(error, self.address, self._certificates)
        return calls.unreachable(self.address, "it ended the stream")

    def _commands(self, ended: threading.Event) -> Iterator[scheduler_pb2.GenerateManyRequest]:
        """What to write. gRPC runs this on a thread of its own, which can outlive the call."""
        while True:
            with self._lock:
                if ended.is_set():
                    return
                if (commands := self._session.commands(time.monotonic())) is None:
                    self._work.wait(self._session.retry_in_s(time.monotonic()))
                    continue
            yield commands
