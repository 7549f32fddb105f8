"""Measures what a request waits for beyond steps and messages: CPU time and wake-ups.

Requests go one at a time to an idle cluster. The steps that the workers report for each, and its
messages, are taken from the time that its client waited.
"""

import asyncio
import contextlib
import secrets
from collections.abc import Sequence
from itertools import cycle, islice
from statistics import median
from typing import NamedTuple

from baton.profile import Overheads
from baton.v1.scheduler_pb2 import ModelState
from baton.workload.live.client import CountingClient
from baton.workload.live.load_generator import LoadGenerator
from baton.workload.rows import TraceRow
from baton.workload.script import Script, open_loop

_PROBES = 24
_SHORT_PROMPT = 8
_IDLE_S = 0.03  # before each, since a process that has slept is slower to answer
FIRST_TOKEN_MESSAGES = 4  # to the scheduler, to the worker, and back
_HAND_OFF_MESSAGES = 6  # the order, two round trips to the source, and the report


class Wait(NamedTuple):
    """What one request's client waited, less the time of its steps."""

    prompt_tokens: int
    first_token_ms: float
    hand_off_ms: float | None  # for its second token, if another worker made that


class _Step(NamedTuple):
    worker: str
    chunk_tokens: int
    duration_ms: float


async def measure_waits(client: CountingClient, model: ModelState, budget_s: float) -> list[Wait]:
    """Short prompts and the longest that take one step, in turn."""
    sizes = [(w.batch_tokens, w.kv_blocks * w.block_tokens // 2) for w in model.workers]
    longest = max(1, min(model.context_tokens // 2, *map(min, sizes)))
    waits = []
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(budget_s):
            for tokens in islice(cycle((min(_SHORT_PROMPT, longest), longest)), _PROBES):
                if wait := await _probe(client, model, tokens):
                    waits.append(wait)
    return waits


def fit_overheads(waits: Sequence[Wait], message_ms: float) -> Overheads:
    """A line through the medians of the shortest and the longest prompts."""
    if not waits:
        return Overheads()
    short, long = min(waits).prompt_tokens, max(waits).prompt_tokens
    short_ms, long_ms = (
        median(wait.first_token_ms for wait in waits if wait.prompt_tokens == tokens)
        for tokens in (short, long)
    )
    if long_ms <= short_ms:
        short_ms = long_ms = median(wait.first_token_ms for wait in waits)
    token_ms = (long_ms - short_ms) / max(1, long - short)
    # A short prompt's KV takes no time on the link.
    hand_offs_ms = [ms for tokens, _, ms in waits if tokens == short and ms is not None]
    return Overheads(
        request_ms=max(0.0, short_ms - short * token_ms - FIRST_TOKEN_MESSAGES * message_ms),
        prompt_token_ms=token_ms,
        transfer_ms=max(0.0, median(hand_offs_ms or [0.0]) - _HAND_OFF_MESSAGES * message_ms),
    )


async def _probe(client: CountingClient, model: ModelState, prompt_tokens: int) -> Wait | None:
    """None if it failed, or other requests' steps came between."""
    before = await _recent_steps(client, model)
    rows = [TraceRow(_IDLE_S, prompt_tokens, 2)]
    script = Script(open_loop(rows))
    run = await LoadGenerator(client, model, script, seed=secrets.randbits(64)).send_all()
    (record,) = run.records
    steps = await _recent_steps(client, model) - before
    prefills = [step for step in steps if step.chunk_tokens]
    decodes = [step for step in steps if not step.chunk_tokens]
    alone = len(decodes) == 1 and sum(step.chunk_tokens for step in prefills) == prompt_tokens
    if not alone or record.first_token_s is None or record.finish_s is None:
        return None
    prefill_ms = sum(step.duration_ms for step in prefills)
    first_ms = (record.first_token_s - record.arrival_s) * 1000 - prefill_ms
    second_ms = (record.finish_s - record.first_token_s) * 1000 - decodes[0].duration_ms
    handed_off = decodes[0].worker != prefills[0].worker
    return Wait(prompt_tokens, first_ms, second_ms if handed_off else None)


async def _recent_steps(client: CountingClient, model: ModelState) -> set[_Step]:
    return {
        _Step(worker.name, step.chunk_tokens, step.duration_ms)
        for worker in model.workers
        for step in await client.steps(worker.name)
    }
