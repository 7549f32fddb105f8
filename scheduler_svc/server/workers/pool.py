"""The connected workers of all models: who may join, who has gone silent, who is being drained."""

import asyncio
import logging
from dataclasses import replace
from weakref import WeakSet

from grpc import StatusCode

from baton.net.protocol import printable
from baton.v1 import worker_pb2
from scheduler_svc.core.messages import Incompatible, WorkerSpec
from scheduler_svc.server import checks
from scheduler_svc.server.errors import STOPPING, Refusal, Status, refusal
from scheduler_svc.server.limits import MAX_REMEMBERED_DRAINS
from scheduler_svc.server.requests.manager import RequestManager
from scheduler_svc.server.requests.model import Model
from scheduler_svc.server.requests.vocabulary import Vocabulary
from scheduler_svc.server.settings import ServerSettings
from scheduler_svc.server.workers.connection import WorkerConnection

log = logging.getLogger(__name__)

_CHECKS_PER_TIMEOUT = 12
_HEARTBEATS_PER_TIMEOUT = 6
_TOKENIZE_WAIT_S = 3.0  # how long a model's first worker waits for pending prompts

_TAKEN_OVER = Status(StatusCode.ALREADY_EXISTS, "a newer stream took this worker's name")


class WorkerPool:
    def __init__(self, settings: ServerSettings, manager: RequestManager) -> None:
        self._settings = settings
        self._manager = manager
        self._connections: dict[str, WorkerConnection] = {}
        self._draining: dict[str, str] = {}  # the instance of each name
        self._expected_names: set[str] = set()
        self._served = WeakSet[Model]()  # have had a worker that takes requests from the scheduler

    @property
    def ready(self) -> bool:
        complete = len(self._expected_names) >= self._settings.expect_workers
        serving = any(model.core.ready for model in self._manager.models)
        return complete and serving and not self._manager.stopping

    def find(self, name: str) -> WorkerConnection:
        """Raises Refusal."""
        connection = self._connections.get(checks.name("worker", name, required=True))
        if connection is None or connection.status is not None:
            names = ", ".join(sorted(self._connections)) or "none"
            raise refusal(StatusCode.NOT_FOUND, f"no worker is named {name!r}; there are: {names}")
        return connection

    def with_tokenizer(self, digest: str) -> Vocabulary | None:
        known = [connection.vocabulary for connection in self._connections.values()]
        known += [model.vocabulary for model in self._manager.models if model.vocabulary]
        return next((each for each in known if each.digest == digest), None)

    async def join(
        self, hello: worker_pb2.Hello, epoch: int, spec: WorkerSpec, vocabulary: Vocabulary
    ) -> WorkerConnection:
        """Raises Refusal."""
        model = self._manager.models.find_or_add(hello.model.name)
        async with model.joining:
            if spec.features:
                self._served.add(model)
            if defines_tokens := self._defines_tokens(model, spec):
                self._check_tokens(model, spec.name, vocabulary)
            self._take_name(spec.name, epoch)
            if defines_tokens and not self._connections_of(model):
                # The core must see everything that waits, to start the most urgent.
                self._manager.set_vocabulary(model, vocabulary)
                await self._manager.inputs[model].wait_idle(_TOKENIZE_WAIT_S)
                self._take_name(spec.name, epoch)
            observer = self._manager.observer
            try:
                connection = WorkerConnection(hello, epoch, spec, model, vocabulary, observer)
            except Incompatible as error:
                raise refusal(StatusCode.FAILED_PRECONDITION, str(error)) from None
        self._welcome(connection)
        return connection

    def leave(self, connection: WorkerConnection, status: Status) -> None:
        connection.close(status)
        if self._connections.get(connection.name) is connection:
            del self._connections[connection.name]
            self._share_vocabulary(connection.model)
            cause = connection.status or status
            level = logging.INFO if cause.code is StatusCode.OK else logging.WARNING
            if not self._manager.stopping:
                log.log(level, "worker %s left: %s", connection.name, printable(cause.message))

    def drain(self, connection: WorkerConnection) -> None:
        if connection.instance:
            self._draining[connection.name] = connection.instance
            if len(self._draining) > MAX_REMEMBERED_DRAINS:
                del self._draining[next(iter(self._draining))]
        connection.drain()

    def stop(self) -> None:
        for connection in list(self._connections.values()):
            self.leave(connection, STOPPING)

    async def watch(self) -> None:
        """Counts checks and not seconds, so time that this process lost is held against nobody."""
        timeout_s = self._settings.worker_timeout_s
        message = f"it was silent for the --worker-timeout-s of {timeout_s:g}"
        while True:
            await asyncio.sleep(timeout_s / _CHECKS_PER_TIMEOUT)
            for connection in list(self._connections.values()):
                connection.silent_checks += 1
                if connection.silent_checks > _CHECKS_PER_TIMEOUT:
                    self.leave(connection, Status(StatusCode.UNAVAILABLE, message))
            self._manager.forget_unused_models()

    def _check_tokens(self, model: Model, name: str, vocabulary: Vocabulary) -> None:
        for other in self._connections_of(model):
            if other.name != name and not other.vocabulary.same_tokens(vocabulary):
                raise refusal(
                    StatusCode.FAILED_PRECONDITION,
                    f"its tokenizer or vocab_size differs from that of {other.name}, which also "
                    f"serves {model.name!r}; give its model another name",
                )

    def _take_name(self, name: str, epoch: int) -> None:
        if self._manager.stopping:
            raise Refusal(STOPPING)
        if old := self._connections.get(name):
            if old.epoch > epoch:
                raise Refusal(_TAKEN_OVER)
            self.leave(old, _TAKEN_OVER)

    def _welcome(self, connection: WorkerConnection) -> None:
        self._connections[connection.name] = connection
        self._share_vocabulary(connection.model)
        self._manager.retry_routing()
        if len(self._expected_names) < self._settings.expect_workers:
            self._expected_names.add(connection.name)
        heartbeat_ms = self._settings.worker_timeout_s * 1000 / _HEARTBEATS_PER_TIMEOUT
        welcome = worker_pb2.Welcome(epoch=connection.epoch, heartbeat_ms=heartbeat_ms)
        welcome.report_steps = connection.model.settings.report_steps
        connection.send(worker_pb2.AttachResponse(welcome=welcome))
        if self._draining.pop(connection.name, None) == connection.instance:
            self.drain(connection)
        role, model = connection.worker.spec.role, connection.model
        log.info("worker %s joined: %s for %s", connection.name, role, model.name)

    def _share_vocabulary(self, model: Model) -> None:
        """The newest worker's tokenizer and defaults apply, and the longest context of any."""
        if serving := self._connections_of(model):
            model.adapters = frozenset().union(*(each.worker.spec.adapters for each in serving))
            longest = max(each.vocabulary.context_tokens for each in serving)
            model.vocabulary = replace(serving[-1].vocabulary, context_tokens=longest)

    def _connections_of(self, model: Model) -> list[WorkerConnection]:
        """Those that define its tokens."""
        return [
            each
            for each in self._connections.values()
            if each.model is model and self._defines_tokens(model, each.worker.spec)
        ]

    def _defines_tokens(self, model: Model, spec: WorkerSpec) -> bool:
        """A worker that has only its own requests gives way to any that takes the scheduler's.

        The vLLM plug-in is one, from each start of its server until `baton engine` pairs with it.
        """
        return bool(spec.features) or model not in self._served
