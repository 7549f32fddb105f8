"""The connected workers of all models: who may join, who has gone silent, who is being drained."""

import asyncio
import logging
from dataclasses import replace

from grpc import StatusCode

from baton.text import Codec
from baton.v1 import worker_pb2
from scheduler_svc.core.messages import Incompatible, WorkerSpec
from scheduler_svc.server import checks
from scheduler_svc.server.desk import Desk
from scheduler_svc.server.errors import STOPPING, Ending, Refusal, printable, refusal
from scheduler_svc.server.limits import MAX_REMEMBERED_DRAINS
from scheduler_svc.server.link import Link
from scheduler_svc.server.model import Model
from scheduler_svc.server.settings import ServerSettings
from scheduler_svc.server.vocabulary import Vocabulary

log = logging.getLogger(__name__)

_CHECKS_PER_TIMEOUT = 12
_HEARTBEATS_PER_TIMEOUT = 6
_SETTLE_S = 3.0  # how long a model's first worker waits for the lobby to be tokenized

_TAKEN_OVER = Ending(StatusCode.ALREADY_EXISTS, "a newer stream took this worker's name")


class Fleet:
    def __init__(self, settings: ServerSettings, desk: Desk) -> None:
        self._settings = settings
        self._desk = desk
        self._links: dict[str, Link] = {}
        self._draining: dict[str, str] = {}  # the instance of each name
        self._expected_names: set[str] = set()

    @property
    def ready(self) -> bool:
        complete = len(self._expected_names) >= self._settings.expect_workers
        serving = any(model.core.ready for model in self._desk.models)
        return complete and serving and not self._desk.stopping

    def find(self, name: str) -> Link:
        """Raises Refusal."""
        link = self._links.get(checks.name("worker", name, required=True))
        if link is None or link.ending is not None:
            names = ", ".join(sorted(self._links)) or "none"
            raise refusal(StatusCode.NOT_FOUND, f"no worker is named {name!r}; there are: {names}")
        return link

    def known_codec(self, digest: str) -> Codec | None:
        known = [link.vocabulary for link in self._links.values()]
        known += [model.vocabulary for model in self._desk.models if model.vocabulary]
        return next((each.codec for each in known if each.digest == digest), None)

    async def join(
        self, hello: worker_pb2.Hello, epoch: int, spec: WorkerSpec, vocabulary: Vocabulary
    ) -> Link:
        """Raises Refusal."""
        model = self._desk.models.find_or_add(hello.model.name)
        async with model.joining:
            self._check_tokens(model, spec.name, vocabulary)
            self._make_way(spec.name, epoch)
            if not model.core.workers:
                # The core must see everything that waits, to start the most urgent.
                self._desk.learn(model, vocabulary)
                assert model.tokenizing is not None
                await model.tokenizing.settle(_SETTLE_S)
                self._make_way(spec.name, epoch)
            try:
                link = Link(hello, epoch, spec, model, vocabulary, self._desk.witness)
            except Incompatible as error:
                raise refusal(StatusCode.FAILED_PRECONDITION, str(error)) from None
        self._welcome(link)
        return link

    def leave(self, link: Link, ending: Ending) -> None:
        link.close(ending)
        if self._links.get(link.name) is link:
            del self._links[link.name]
            self._share_vocabulary(link.model)
            cause = link.ending or ending
            level = logging.INFO if cause.code is StatusCode.OK else logging.WARNING
            if not self._desk.stopping:
                log.log(level, "worker %s left: %s", link.name, printable(cause.message))

    def drain(self, link: Link) -> None:
        if link.instance:
            self._draining[link.name] = link.instance
            if len(self._draining) > MAX_REMEMBERED_DRAINS:
                del self._draining[next(iter(self._draining))]
        link.drain()

    def stop(self) -> None:
        for link in list(self._links.values()):
            self.leave(link, STOPPING)

    async def watch(self) -> None:
        """Counts checks and not seconds, so time that this process lost is held against nobody."""
        timeout_s = self._settings.worker_timeout_s
        message = f"it was silent for the --worker-timeout-s of {timeout_s:g}"
        while True:
            await asyncio.sleep(timeout_s / _CHECKS_PER_TIMEOUT)
            for link in list(self._links.values()):
                link.silent_checks += 1
                if link.silent_checks > _CHECKS_PER_TIMEOUT:
                    self.leave(link, Ending(StatusCode.UNAVAILABLE, message))
            self._desk.models.forget_unused()

    def _check_tokens(self, model: Model, name: str, vocabulary: Vocabulary) -> None:
        for other in self._links_of(model):
            if other.name != name and not other.vocabulary.same_tokens(vocabulary):
                raise refusal(
                    StatusCode.FAILED_PRECONDITION,
                    f"its tokenizer or vocab_size differs from that of {other.name}, which also "
                    f"serves {model.name!r}; give its model another name",
                )

    def _make_way(self, name: str, epoch: int) -> None:
        if self._desk.stopping:
            raise Refusal(STOPPING)
        if old := self._links.get(name):
            if old.epoch > epoch:
                raise Refusal(_TAKEN_OVER)
            self.leave(old, _TAKEN_OVER)

    def _welcome(self, link: Link) -> None:
        self._links[link.name] = link
        self._share_vocabulary(link.model)
        self._desk.route_strays()
        if len(self._expected_names) < self._settings.expect_workers:
            self._expected_names.add(link.name)
        heartbeat_ms = self._settings.worker_timeout_s * 1000 / _HEARTBEATS_PER_TIMEOUT
        welcome = worker_pb2.Welcome(epoch=link.epoch, heartbeat_ms=heartbeat_ms)
        link.send(worker_pb2.AttachResponse(welcome=welcome))
        if self._draining.pop(link.name, None) == link.instance:
            self.drain(link)
        log.info("worker %s joined: %s for %s", link.name, link.worker.spec.role, link.model.name)

    def _share_vocabulary(self, model: Model) -> None:
        """The newest worker's tokenizer and defaults apply, and the longest context of any."""
        links = self._links_of(model)
        if known := [link.vocabulary for link in links]:
            model.adapters = frozenset(name for link in links for name in link.worker.spec.adapters)
            longest = max(vocabulary.context_tokens for vocabulary in known)
            model.learn(replace(known[-1], context_tokens=longest))

    def _links_of(self, model: Model) -> list[Link]:
        return [link for link in self._links.values() if link.model is model]
