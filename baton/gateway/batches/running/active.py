"""One batch in progress, as far as this gateway runs it."""

import asyncio
import contextlib
import logging
import math
import random
import secrets
import time
from collections.abc import Callable

from baton.gateway.batches import results
from baton.gateway.batches.records import Line
from baton.gateway.batches.requests import line_digest, line_seed
from baton.gateway.batches.resources import Resources
from baton.gateway.batches.results import LineId, Summary
from baton.gateway.batches.running.leases import LeasedLines
from baton.gateway.batches.store.batches import Unfinished
from baton.gateway.http.bodies import Body
from baton.gateway.http.errors import RETRY_AFTER_S, ApiError
from baton.gateway.http.sse import dumps
from baton.gateway.pipeline.detached import LineRun
from baton.gateway.pipeline.detached import Result as Reply
from baton.gateway.pipeline.service import BatchLine
from baton.gateway.storage.errors import DatabaseUnavailable
from baton.text.lanes import Share

log = logging.getLogger(__name__)

FIRST_RETRY_S, MAX_RETRY_S = 0.25, 15.0

_MAX_QUOTED_BYTES = 4096


class ActiveBatch:
    """It is a Source for `pacing.feed`."""

    def __init__(
        self,
        batch: Unfinished,
        resources: Resources,
        lines: LeasedLines,
        on_line_end: Callable[[int], None],
    ) -> None:
        self.id, self.tenant, self.token = batch.id, batch.tenant, batch.token
        self.lines = lines
        self.running = 0
        self._model, self._priority = batch.model, batch.priority
        self._resources = resources
        self._endpoint = resources.endpoints[batch.endpoint]
        self._share = Share(batch.tenant, urgency=resources.settings.urgency(batch.priority))
        self._on_line_end = on_line_end
        self._tasks: set[asyncio.Task[None]] = set()
        self._waiting: dict[LineRun, int] = {}  # their choices
        self._retry_s: dict[int, float] = {}  # by number, the last wait of a line that met a fault
        self._clashes: set[int] = set()  # lines whose ids are live for a gateway that was cut off
        self._paused_until_s = -math.inf
        # After a 429 it begins again with one line in a round, since each refusal costs tokenizing.
        self._burst = math.inf
        self._started = 0  # in this round
        self._is_revoked = False

    async def run(self) -> None:
        """Until the batch stops. If this is cancelled first, it gives back what it holds."""
        try:
            await self.lines.keep_exchanging()
        except asyncio.CancelledError:
            await self._cancel_lines()
            await self.lines.give_back()
            raise
        finally:
            await self._cancel_lines()
        if self._is_revoked:
            with contextlib.suppress(DatabaseUnavailable):  # then it is found again
                await self._resources.end_revoked(self.id)

    def revoke(self) -> None:
        """Ends the batch, once the results so far are stored."""
        self._is_revoked = True
        self.lines.stop()

    def begin_round(self) -> None:
        if self._started >= self._burst:
            self._burst *= 2
        self._started = 0

    @property
    def can_start(self) -> bool:
        is_held_back = self._started >= self._burst or time.monotonic() < self._paused_until_s
        return bool(self.lines.queue) and not is_held_back

    def count_waiting(self) -> int:
        self._waiting = {run: count for run, count in self._waiting.items() if not run.has_begun}
        return sum(self._waiting.values())

    def start_line(self) -> int:
        line, resources = self.lines.queue.popleft(), self._resources
        # By this id, usage counts a line once however often it runs. It ignores what follows a #.
        request_id = self._endpoint.id_prefix + line_digest(self.id, line.custom_id).hex()[-24:]
        if line.number in self._clashes:
            request_id += f"#{secrets.token_hex(4)}"
        request = BatchLine(
            body=line.body,
            key=self.token,
            tenant=self.tenant,
            priority=self._priority,
            batch_id=self.id,
            request_id=request_id,
            default_seed=line_seed(self.id, line.custom_id),
            default_model=self._model,
        )
        run = LineRun(resources.pipeline, resources.middleware, self._endpoint.api, request)
        self._waiting[run] = line.choices
        self.running += line.choices
        self._started += 1
        task = asyncio.create_task(self._run_line(line, run, request_id))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return line.choices

    async def _run_line(self, line: Line, run: LineRun, request_id: str) -> None:
        try:
            (status, body, retry_after_s), summary = await self._read(await run.run())
            if results.must_wait(status, summary):
                self._waiting[run] = line.choices
                await self._hold_back(line, status, retry_after_s)
                self.lines.queue.appendleft(line)
                return
            line_id = LineId(self.id, line.number, line.custom_id)
            result = results.answered(line_id, request_id, status, body, summary.usage)
            self.lines.finish(line, result)
            self._retry_s.pop(line.number, None)
            self._clashes.discard(line.number)
            self._on_line_end(line.choices)
        finally:
            self._waiting.pop(run, None)
            self.running -= line.choices

    async def _read(self, reply: Reply) -> tuple[Reply, Summary]:
        """An attached server's reply that is no JSON object becomes an error that quotes it."""
        try:
            body = Body([reply.body], self._resources.pipeline.parser)
            return reply, await body.read(results.summarize, self._share)
        except ApiError as error:
            status = error.status if error.status == 503 else reply.status
        quoted = reply.body[:_MAX_QUOTED_BYTES].decode(errors="replace")
        message = f"the model's server replied with no JSON object: {quoted}"
        failure = ApiError(status if status >= 400 else 502, "bad_reply", message)
        return Reply(failure.status, dumps({"error": failure.fields()}).encode(), None), Summary()

    async def _hold_back(self, line: Line, status: int, retry_after_s: float | None) -> None:
        """A limit holds for all of the batch's lines. Another fault may be met by this alone."""
        if status == 429:
            self._paused_until_s = time.monotonic() + (retry_after_s or RETRY_AFTER_S)
            self._burst, self._started = 1, 0
            return
        if status == 409:
            self._clashes.add(line.number)
        wait_s = min(2 * self._retry_s.get(line.number, FIRST_RETRY_S / 2), MAX_RETRY_S)
        self._retry_s[line.number] = wait_s
        log.debug("line %d of %s got a %d, and is sent again", line.number, self.id, status)
        await asyncio.sleep(random.uniform(wait_s / 2, wait_s))

    async def _cancel_lines(self) -> None:
        self._paused_until_s = math.inf
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
