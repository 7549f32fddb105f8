"""An attempt that ends leaves its answer's blocks in the device's cache."""

from array import array

import pytest

from baton import hashing
from baton.v1 import worker_pb2 as pb
from tests.support.fakes.worker_script import batch, grant, place
from tests.support.rigs.tiers_rig import HASHES, compute, finish, prompt_of
from worker_runtime.toy import reference_answer

PROMPT = list(range(20))
ANSWER = reference_answer(PROMPT, 60, ignore_eos=True)


def names(token_ids):
    return list(hashing.chain_blocks(array("i", token_ids), 16, hashing.first_seed("")))


def named(attempt, prompt=PROMPT, max_tokens=60, cache_answer=True, **more):
    order, hashes = place(attempt, prompt, max_tokens, **more), names(prompt[:-1])
    order.place.block_hashes[:] = hashes
    order.place.hash_seed = hashes[-1] if hashes else hashing.first_seed("")
    order.place.cache_answer = cache_answer
    return order


async def cached(scheduler, worker):
    return list((await scheduler.rejoined(worker)).hello.cached_blocks)


@pytest.mark.parametrize("overlap", [True, False])
async def test_the_next_turn_computes_only_what_follows_the_answer(scheduler, overlap):
    worker = await scheduler.toy(overlap=overlap)
    worker.order(named(1), batch((1, 0, 20)), grant(1))
    turn = [*PROMPT, *await worker.answer(1), 1, 2, 3]
    worker.order(named(2, turn, 8))
    assert await finish(worker, 2, turn) == 83 - 64  # the 80th token was sampled, and has no KV


@pytest.mark.parametrize(("tokens", "blocks"), [(28, 2), (29, 3)])
async def test_a_step_launched_past_a_stop_token_adds_no_block(scheduler, tokens, blocks):
    assert ANSWER.index(ANSWER[tokens - 1]) == tokens - 1
    worker = await scheduler.toy(toy_step_ms=2)
    worker.order(named(1, stop_token_ids=[ANSWER[tokens - 1]]), batch((1, 0, 20)), grant(1))
    await worker.answer(1)
    assert await cached(scheduler, worker) == names(PROMPT + ANSWER)[:blocks][::-1]


@pytest.mark.parametrize(
    ("orders", "blocks"),
    [
        (["release"], 3),
        ([], 3),  # it ends with the epoch
        (["swap_out", "swap_in", "release"], 3),
        (["swap_out", "release"], 1),
    ],
)
async def test_an_attempt_that_is_cut_short_caches_what_the_device_has(scheduler, orders, blocks):
    worker = await scheduler.toy()
    worker.order(named(1), batch((1, 0, 20)), grant(1, 50))
    await worker.until(lambda: len(worker.tokens[1]) == 31)
    worker.order(*(pb.Order(**{name: 1}) for name in orders))
    await worker.until(lambda: len(worker.updates[1]) == len(orders))
    worker = await scheduler.rejoined(worker)
    assert list(worker.hello.cached_blocks) == names(PROMPT + ANSWER)[:blocks][::-1]
    worker.order(named(2, PROMPT + ANSWER, 8))
    assert await finish(worker, 2, PROMPT + ANSWER) == 80 - 16 * blocks


async def test_a_resumed_answer_that_is_released_before_its_prefill_adds_nothing(scheduler):
    worker = await scheduler.toy()
    worker.order(named(1, answer=ANSWER[:50]))
    await worker.run_batch((1, 0, 40))
    assert await cached(scheduler, worker) == names(PROMPT + ANSWER)[:2][::-1]


async def test_the_same_answer_twice_is_cached_once_and_loses_no_block(scheduler):
    worker = await scheduler.toy(kv_tokens=160)
    for first in (1, 3, 5):
        both = (first, first + 1)
        worker.order(*map(named, both), batch(*((a, 0, 20) for a in both)), *map(grant, both))
        assert [await worker.answer(attempt) for attempt in both] == [ANSWER] * 2
    worker = await scheduler.rejoined(worker)
    assert list(worker.hello.cached_blocks) == names(PROMPT + ANSWER)[:4][::-1]
    await compute(worker, [9] * 159)


async def test_a_block_that_a_placed_turn_has_yet_to_write_is_not_taken_as_written(scheduler):
    worker = await scheduler.toy()
    worker.order(named(2, PROMPT + ANSWER, 8), named(1), batch((1, 0, 20)), grant(1))
    await worker.answer(1)
    assert await finish(worker, 2, PROMPT + ANSWER) == 80 - 16


@pytest.mark.parametrize("given", [{"cache_answer": False}, {"spans": [(17, 2, b"image")]}])
async def test_an_answer_is_not_cached_unasked_or_after_a_span_with_no_name(scheduler, given):
    worker = await scheduler.toy()
    worker.order(named(1, **given), batch((1, 0, 20)), grant(1))
    await worker.answer(1)
    assert await cached(scheduler, worker) == names(PROMPT)


async def test_demoted_blocks_are_evicted_first_and_their_tail_before_their_head(scheduler):
    worker = await scheduler.toy()
    await compute(worker, prompt_of(1))
    await compute(worker)
    worker.order(pb.Order(demote_blocks=pb.DemoteBlocks(block_hashes=[*HASHES[2:], 404])))
    await worker.settle()
    order = await cached(scheduler, worker)
    assert (order[:4], order[-2:]) == (HASHES[:1:-1], HASHES[1::-1])


async def test_a_hash_of_the_prompts_last_block_misnames_no_block_of_the_answer(scheduler):
    worker, prompt = await scheduler.toy(), list(range(32))
    order = named(1, prompt, 40)
    order.place.block_hashes[:] = names(prompt)
    order.place.hash_seed = names(prompt)[-1]
    worker.order(order, batch((1, 0, 32)), grant(1))
    turn = [*prompt, *await worker.answer(1)]
    assert await cached(scheduler, worker) == names(turn)[:4][::-1]
