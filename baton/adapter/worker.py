"""Turns the scheduler's orders into tasks, one for each request to the server."""

import asyncio
import logging
from collections.abc import Collection

from baton.adapter.attempts.attempt import Attempt
from baton.adapter.attempts.reports import ReportBatcher
from baton.adapter.attempts.runner import AttemptRunner
from baton.adapter.cache.follower import CacheFollower
from baton.adapter.discovery import Registration
from baton.telemetry.tracing import Tracing
from baton.v1 import worker_pb2 as pb
from baton.worker.connection import Send

log = logging.getLogger(__name__)

_KEPT_UNTIL_RELEASED = (pb.UPDATE_KIND_PREFILLED, pb.UPDATE_KIND_PULL_FAILED)


class Worker:
    def __init__(
        self,
        registration: Registration,
        runner: AttemptRunner,
        tracing: Tracing,
        report_interval_ms: float,
        cache: CacheFollower | None = None,
    ) -> None:
        self.tokenizer = registration.tokenizer
        self._hello = registration.hello
        self._plugin = registration.plugin
        self._runner = runner
        self._cache = cache
        self._tracing = tracing
        self._report_interval_s = report_interval_ms / 1000
        self._attempts: dict[int, Attempt] = {}
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._reports: ReportBatcher | None = None

    async def begin_epoch(self, send: Send) -> pb.Hello:
        self.close("")
        self._reports = ReportBatcher(send, self._report_interval_s)
        if self._cache:
            self._cache.begin_epoch(self._reports.cache)
        return self._hello

    def welcome(self, welcome: pb.Welcome) -> None:
        """A self-paced worker needs nothing of it."""

    def deliver(self, orders: pb.Orders) -> None:
        for order in orders.orders:
            match order.WhichOneof("order"):
                case "place":
                    self._place(order.place)
                case "pull":
                    self._pull(order.pull)
                case "release":
                    self._release(order.release, "")
                case "swap_out":
                    self._evict(order.swap_out)
                case "swap_in":
                    self._resume(order.swap_in)

    @property
    def attempts(self) -> Collection[Attempt]:
        return self._attempts.values()

    def limit_sequences(self, max_sequences: int) -> None:
        """Gives back the requests that wait inside the server, which are the last that it got."""
        self._hello.budgets.max_sequences = max_sequences  # for the next scheduler
        if self._reports:
            self._reports.limit_sequences(max_sequences)
        for attempt_id in list(self._tasks)[max_sequences:]:
            if not self._attempts[attempt_id].has_output:
                self._release(attempt_id, "the server had no slot for it")

    def count_attempts(self) -> int:
        return len(self._attempts)

    def close(self, cause: str) -> None:
        """Drops every request and reports nothing, as the stream is about to end."""
        if self._reports:
            self._reports.close()
            self._reports = None
        for attempt_id in list(self._attempts):
            self._release(attempt_id, cause)

    def _place(self, given: pb.Place) -> None:
        if self._reports is None:
            return
        place = pb.Place()
        place.CopyFrom(given)  # or it would keep the whole message alive
        attempt = self._attempts[place.attempt] = Attempt(place, self._reports, self._tracing)
        if self._cache:
            self._cache.placed(place)
        if self._plugin and place.HasField("passthrough") and not place.passthrough.resumable:
            attempt.tag = self._plugin.tag(place.attempt)
        if not place.awaits_pull:
            self._start(attempt)

    def _pull(self, pull: pb.Pull) -> None:
        if attempt := self._attempts.get(pull.attempt):
            try:
                attempt.take_ticket(pull.ticket)
            except (ValueError, TypeError):
                error = "the ticket is not from baton engine"
                attempt.report(pb.Update(kind=pb.UPDATE_KIND_PULL_FAILED, error=error))
            else:
                attempt.pulling = True
                self._start(attempt)

    def _evict(self, attempt_id: int) -> None:
        attempt = self._attempts.get(attempt_id)
        if self._plugin and attempt and attempt.tag:
            self._plugin.evict(attempt.tag)
            attempt.silence.suspend(True)
            attempt.report(pb.Update(kind=pb.UPDATE_KIND_SWAPPED_OUT))
        else:
            self._release(attempt_id, "")

    def _resume(self, attempt_id: int) -> None:
        if self._plugin and (attempt := self._attempts.get(attempt_id)):
            self._plugin.resume(attempt.tag)
            attempt.silence.suspend(False)
            attempt.report(pb.Update(kind=pb.UPDATE_KIND_SWAPPED_IN))

    def _start(self, attempt: Attempt) -> None:
        self._tasks[attempt.place.attempt] = asyncio.create_task(self._run(attempt))

    async def _run(self, attempt: Attempt) -> None:
        """A release cancels it, so nothing is reported of an attempt after its end."""
        try:
            update = await self._runner.run(attempt)
        except Exception as error:  # its slot must not be lost to a bug
            log.exception("could not run request %r", attempt.place.request_id)
            cause = f"baton engine raised {type(error).__name__}"
            update = pb.Update(kind=pb.UPDATE_KIND_FAILED, error=cause)
        if self._tasks.pop(attempt.place.attempt, None) is None:
            return
        if update.kind in _KEPT_UNTIL_RELEASED:
            attempt.report(update)
        else:
            self._end(attempt, update)

    def _release(self, attempt_id: int, cause: str) -> None:
        if task := self._tasks.pop(attempt_id, None):
            task.cancel()
        if attempt := self._attempts.get(attempt_id):
            self._end(attempt, pb.Update(kind=pb.UPDATE_KIND_RELEASED, error=cause))

    def _end(self, attempt: Attempt, update: pb.Update) -> None:
        del self._attempts[attempt.place.attempt]
        if self._plugin:
            self._plugin.forget(attempt.tag)
        attempt.end(update, self._hello.name)
