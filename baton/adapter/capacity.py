"""Notices that a server runs fewer sequences at once than the scheduler was told.

The others then wait inside it, where no urgent request can pass them. A queue there shows a limit
of sequences only if neither the KV nor a long prompt explains it.
"""

import asyncio
import logging
import time
from collections.abc import Collection

from baton.adapter.attempts.attempt import Attempt
from baton.adapter.dialects.metrics import ServerLoad
from baton.adapter.discovery import Registration
from baton.adapter.http.errors import ServerError, parsing_reply
from baton.adapter.worker import Worker

log = logging.getLogger(__name__)

POLL_S = 0.25
_SIGHTINGS = 4  # of a full server, in one spell of queueing
_FULL_KV_SHARE = 0.95


class LimitFinder:
    def __init__(self, kv_tokens: int) -> None:
        self.most_running = 0
        self._kv_tokens = kv_tokens
        self._sightings = 0
        self._last: ServerLoad | None = None

    def observe(self, load: ServerLoad, writing: int, longest_prompt: int) -> int | None:
        """Takes how many requests have output, and the longest prompt of the others."""
        last, self._last = self._last, load
        if load.running > self.most_running or not load.has_queue:
            self.most_running, self._sightings = max(self.most_running, load.running), 0
        # A reply that is not streamed shows no output, but the server's counters do.
        steps = load.steps - last.steps if last else 0
        written = load.output_tokens - last.output_tokens if last else 0
        all_decode = writing >= load.running or 0 < steps * load.running <= written
        has_kv = load.kv_share + longest_prompt / self._kv_tokens < _FULL_KV_SHARE
        if load.has_queue and all_decode and has_kv and 0 < load.running == self.most_running:
            self._sightings += 1
        return self.most_running if self._sightings >= _SIGHTINGS else None

    def reset(self) -> None:
        self._sightings, self._last = 0, None


async def watch_capacity(registration: Registration, worker: Worker) -> None:
    """Asks the server only while more requests are open than it was ever seen to run."""
    hello = registration.hello
    finder = LimitFinder(hello.budgets.kv_blocks * hello.model.block_tokens)
    while True:
        await asyncio.sleep(POLL_S)
        if not _may_be_queued(worker.attempts, finder.most_running):
            finder.reset()
            continue
        try:
            with parsing_reply():
                load = await registration.dialect.load()
        except ServerError:  # for the health monitor to judge
            continue
        if load is None:
            return
        silent = [each.place for each in worker.attempts if not each.has_output]
        longest = max((len(each.token_ids) or each.prompt_tokens for each in silent), default=0)
        limit = finder.observe(load, len(worker.attempts) - len(silent), longest)
        if limit and limit < hello.budgets.max_sequences:
            log.warning(
                "the server runs at most %d sequences at once, so the limit is lowered from %d; "
                "set --max-sequences %d to start with it",
                *(limit, hello.budgets.max_sequences, limit),
            )
            worker.limit_sequences(limit)


def _may_be_queued(attempts: Collection[Attempt], most_running: int) -> bool:
    before_s = time.monotonic() - POLL_S
    return len(attempts) > most_running and any(
        not each.has_output and each.start_s < before_s for each in attempts
    )
