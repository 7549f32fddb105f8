"""Writes the output and the error file of a batch that has stopped, and ends it."""

import contextlib
import time
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import TypeVar

from sqlalchemy import Connection

from baton.gateway.batches.records import Batch
from baton.gateway.batches.resources import Resources
from baton.gateway.batches.results import LineId, not_answered
from baton.gateway.batches.store import batches, lines
from baton.gateway.storage.file_writer import StoredFile

T = TypeVar("T")


class _Superseded(Exception):
    """Another gateway has done it."""


class Finalization:
    """It can be run again after a failure, and by two gateways at once."""

    def __init__(self, batch: Batch, resources: Resources) -> None:
        self._batch = batch
        self._database, self._files = resources.database, resources.files

    async def run(self) -> None:
        batch = self._batch
        with contextlib.suppress(_Superseded):
            if batch.completed and not batch.output_file_id:
                await self._write_file("output", self._results(is_error=False))
            if batch.completed < batch.total and not batch.error_file_id:
                await self._write_file("error", self._errors())
            await self._database.write(self._end)

    async def _write_file(self, kind: str, content: AsyncIterator[bytes]) -> None:
        batch = self._batch
        async with self._files.writer(batch.tenant, is_limited=False) as writer:
            async for data in content:
                await writer.write(data)
            attach = partial(self._attach, f"{kind}_file_id")
            name = f"{batch.id}_{kind}.jsonl"
            await writer.finish(name, "batch_output", batch.output_lifetime_s, attach)

    async def _errors(self) -> AsyncIterator[bytes]:
        async for data in self._results(is_error=True):
            yield data
        batch, after = self._batch, 0
        assert batch.outcome
        read = partial(lines.unanswered_after, batch_id=batch.id)
        while page := await self._leased(partial(read, after=after)):
            yield b"".join(not_answered(LineId(batch.id, *line), batch.outcome) for line in page)
            after = page[-1][0]

    async def _results(self, is_error: bool) -> AsyncIterator[bytes]:
        read, after = partial(lines.results_after, batch_id=self._batch.id, is_error=is_error), 0
        while page := await self._leased(partial(read, after=after)):
            yield b"".join(data for _, data in page)
            after = page[-1][0]

    async def _leased(self, read: Callable[[Connection], T]) -> T:
        def work(connection: Connection) -> T:
            if not batches.renew(connection, self._batch):
                raise _Superseded
            return read(connection)

        return await self._database.write(work)

    def _attach(self, field: str, connection: Connection, file: StoredFile) -> None:
        batch = self._batch
        is_unfinished = batches.renew(connection, batch)  # which locks it
        if not is_unfinished or getattr(batches.get(connection, batch.tenant, batch.id), field):
            raise _Superseded
        batches.change(connection, batch, **{field: file.id})

    def _end(self, connection: Connection) -> None:
        batch, now_s = self._batch, time.time()
        ended = {"status": batch.outcome, "ended_s": now_s, "sweep_s": now_s}
        batches.change(connection, batch, **ended, failed=batch.total - batch.completed)
        batches.release_input(connection, batch)
