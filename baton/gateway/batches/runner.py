"""Finds the batches that need work, and keeps that work going in the background."""

import asyncio
import contextlib
import logging
from collections import defaultdict
from collections.abc import Callable, Coroutine, Hashable
from functools import partial
from typing import Any, NamedTuple

from sqlalchemy import Connection

from baton.gateway.batches.finalizing import Finalization
from baton.gateway.batches.records import STOPPED, Status
from baton.gateway.batches.resources import Resources
from baton.gateway.batches.running.active import ActiveBatch
from baton.gateway.batches.running.feeder import Feeder
from baton.gateway.batches.running.leases import LeasedLines
from baton.gateway.batches.store import batches, sweeping
from baton.gateway.batches.store.batches import Unfinished
from baton.gateway.batches.validation import Validation
from baton.gateway.http.errors import ApiError

log = logging.getLogger(__name__)

POLL_S = 1.0
MAX_ACTIVE_BATCHES = 256
MAX_JOBS = 4  # validations and finalizations, of which a tenant has one at a time
MAX_HELD_BYTES = 32 * 2**20  # of lines and results

_CLOSING_S = 2.0


class _Work(NamedTuple):
    in_progress: list[Unfinished]
    jobs: list[Unfinished]
    overdue: list[str]


class _Tasks(dict[Hashable, asyncio.Task[None]]):
    """Those that are running, by name."""

    def start(
        self,
        name: Hashable,
        work: Coroutine[Any, Any, None],
        then: Callable[[], None] = lambda: None,
    ) -> None:
        def end(task: asyncio.Task[None]) -> None:
            del self[name]
            if not task.cancelled() and (error := task.exception()):
                log.error("work on a batch failed, and will be tried again", exc_info=error)
            then()

        self[name] = asyncio.create_task(work)
        self[name].add_done_callback(end)


class BatchRunner:
    """Every gateway has one. They agree through the database alone."""

    def __init__(self, resources: Resources) -> None:
        self._resources, self._database = resources, resources.database
        self._woken = asyncio.Event()
        self._active: dict[str, dict[str, ActiveBatch]] = defaultdict(dict)  # by tenant and id
        self._feeders: dict[tuple[str, int], Feeder] = {}  # by model and priority
        self._batch_tasks, self._feeder_tasks = _Tasks(), _Tasks()  # named as those are
        self._jobs, self._polling = _Tasks(), _Tasks()

    def wake(self) -> None:
        """For when a batch has changed. Other gateways find that within POLL_S."""
        self._woken.set()

    def start(self) -> None:
        self._polling.start("polling", self._keep_polling())

    async def close(self) -> None:
        """Stores the results that it has, and leaves the rest to other gateways."""
        groups = (self._polling, self._batch_tasks, self._feeder_tasks, self._jobs)
        tasks = [task for group in groups for task in group.values()]
        for task in tasks:
            task.cancel()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_CLOSING_S):
                await asyncio.gather(*tasks, return_exceptions=True)

    async def sweep(self) -> bool:
        """For a Sweeper. A batch's record is kept for as long as a file is."""
        return await sweeping.sweep(self._database, self._resources.settings.file_retention_s)

    async def _keep_polling(self) -> None:
        while True:
            self._woken.clear()
            try:
                if self._database.is_made:
                    await self._poll()
            except ApiError:
                pass  # the database logs its own outages
            except Exception:
                log.exception("the batches could not be read")
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(POLL_S):
                    await self._woken.wait()

    async def _poll(self) -> None:
        work = await self._database.read(_find_work)
        for batch_id in self._batch_tasks.keys() - {batch.id for batch in work.in_progress}:
            self._batch_tasks[batch_id].cancel()
        for batch in work.in_progress:
            if batch.id not in self._batch_tasks:
                self._activate(batch)
        for name, feeder in self._feeders.items():
            if name not in self._feeder_tasks:
                self._feeder_tasks.start(name, feeder.run(), partial(self._drop_feeder, name))
        for batch in work.jobs:
            if batch.tenant not in self._jobs and len(self._jobs) < MAX_JOBS:
                self._jobs.start(batch.tenant, self._do_job(batch))
        for batch_id in work.overdue:
            expire = partial(batches.stop, batch_id=batch_id, outcome=Status.EXPIRED)
            await self._database.write(expire)
            self.wake()

    async def _do_job(self, found: Unfinished) -> None:
        with contextlib.suppress(ApiError):  # the job is taken again when its lease runs out
            if batch := await self._database.write(partial(batches.lease, found=found)):
                job = Validation if batch.status == Status.VALIDATING else Finalization
                await job(batch, self._resources).run()
            self.wake()

    def _activate(self, found: Unfinished) -> None:
        name = (found.model, found.priority)
        feeder = self._feeders.setdefault(name, Feeder(*name, self._resources))
        lines = LeasedLines(found.id, self._database, partial(self._room_bytes, found), feeder.wake)
        batch = ActiveBatch(found, self._resources, lines, feeder.count_ended)
        self._active[batch.tenant][batch.id] = batch
        feeder.batches.append(batch)
        self._batch_tasks.start(batch.id, self._run(batch), partial(self._drop, batch, feeder))

    async def _run(self, batch: ActiveBatch) -> None:
        await batch.run()
        self.wake()

    def _drop(self, batch: ActiveBatch, feeder: Feeder) -> None:
        feeder.batches.remove(batch)
        del self._active[batch.tenant][batch.id]
        if not self._active[batch.tenant]:
            del self._active[batch.tenant]

    def _drop_feeder(self, name: tuple[str, int]) -> None:
        if not self._feeders[name].batches:
            del self._feeders[name]

    def _room_bytes(self, found: Unfinished) -> int:
        """Tenants have equal parts, so that one whose lines wait cannot keep others out."""
        its = self._active[found.tenant]
        part = MAX_HELD_BYTES // len(self._active)
        for_tenant = part - sum(batch.lines.held_bytes for batch in its.values())
        return min(for_tenant, part // len(its) - its[found.id].lines.held_bytes)


def _find_work(connection: Connection) -> _Work:
    return _Work(
        batches.unfinished(connection, [Status.IN_PROGRESS], MAX_ACTIVE_BATCHES),
        batches.unfinished(connection, [Status.VALIDATING, *STOPPED], MAX_ACTIVE_BATCHES),
        batches.overdue(connection),
    )
