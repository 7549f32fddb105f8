"""Stops, swaps, pauses and pulls at random moments, in a pool whose blocks are reused at once."""

import asyncio
import itertools
import random

from baton.v1 import worker_pb2 as pb
from tests.support.fakes.worker_script import (
    ScriptedScheduler,
    batch,
    grant,
    kind_name,
    place,
    pull,
)
from worker_runtime.toy import reference_answer

SLOTS, BLOCKS_EACH, REQUESTS_EACH = 4, 4, 12
STOPS = list(range(0, 256, 12))


async def request(source, worker, attempt, rng):
    prompt = [7] * rng.choice([0, 16]) + rng.choices(range(256), k=rng.randint(2, 28))
    answer = reference_answer(prompt, 20, ignore_eos=True, stop_token_ids=STOPS)
    length, pulled = len(prompt), len(answer) > 1 and rng.random() < 0.7
    if pulled:
        source.order(place(attempt, prompt), batch((attempt, 0, length)))
        await source.until(lambda: source.tokens[attempt])
        worker.order(place(attempt, prompt, 20, answer=answer[:1], stop_token_ids=STOPS))
        worker.order(pull(attempt, source.hello.kv_address, attempt, length), grant(attempt))
    else:
        chunks = batch((attempt, 0, length // 2)), batch((attempt, length // 2, length))
        worker.order(place(attempt, prompt, 20, stop_token_ids=STOPS), *chunks, grant(attempt))

    await worker.until(lambda: worker.tokens[attempt])
    swap = [pb.Order(swap_out=attempt), pb.Order(swap_in=attempt)]
    worker.order(*rng.choice([[], [pb.Order(pause=attempt)], swap]), grant(attempt))
    await worker.until(lambda: {"FINISHED", "FAILED"} & {*map(kind_name, worker.updates[attempt])})
    assert worker.tokens[attempt] == answer[pulled:]


async def test_every_answer_is_the_undisturbed_one():
    async with ScriptedScheduler() as scheduler:
        source = await scheduler.toy("source")
        worker = await scheduler.toy(toy_step_ms=4, kv_tokens=SLOTS * BLOCKS_EACH * 16)
        attempts = itertools.count(1)

        async def fill_slot(rng):
            for _ in range(REQUESTS_EACH):
                await request(source, worker, next(attempts), rng)

        await asyncio.gather(*(fill_slot(random.Random(seed)) for seed in range(SLOTS)))
    kinds = {kind_name(update) for updates in worker.updates.values() for update in updates}
    assert kinds == {"PULLED", "PAUSED", "SWAPPED_OUT", "SWAPPED_IN", "FINISHED"}
