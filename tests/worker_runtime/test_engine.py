"""A toy worker obeys each order as worker.proto says."""

import hashlib

import pytest

from baton.v1 import common_pb2
from baton.v1 import worker_pb2 as pb
from tests.support.fakes.worker_script import (
    ScriptedScheduler,
    batch,
    block_hashes,
    grant,
    place,
    whole,
)
from worker_runtime.toy import reference_answer, reference_logprobs

PROMPT = list(range(50))
OTHER = list(range(100, 150))


def expected(prompt=PROMPT, max_tokens=8, **more):
    return reference_answer(prompt, max_tokens, ignore_eos=True, **more)


@pytest.fixture
async def scheduler():
    async with ScriptedScheduler() as scripted:
        yield scripted


async def test_hello_describes_the_worker_and_the_tokenizer_matches_its_digest(scheduler):
    scheduler.want_tokenizer = True
    worker = await scheduler.toy(served_model_name="tiny", profile="h100-llama3-8b", chunking=False)
    hello = worker.hello
    assert (hello.protocol_version, hello.role) == (1, common_pb2.ROLE_DECODE)
    assert (hello.model.name, hello.model.context_tokens) == ("tiny", 32_768)
    assert hello.budgets.kv_blocks * hello.model.block_tokens == 262_144
    assert hello.abilities == pb.Abilities(
        packed_tokens=True,
        transfer=True,
        pause=True,
        prefix_cache=True,
        prefetch=True,
        logprobs=True,
        penalties=True,
        grammar=True,
        logit_filters=True,
        answer_cache=True,
        host_cache=True,
        share_blocks=True,
    )
    assert hello.step_costs.memory_ms == 6.5
    serialized = worker.tokenizer.SerializeToString(deterministic=True)
    assert hello.model.tokenizer_digest == hashlib.sha256(serialized).hexdigest()


async def test_decodes_and_a_chunk_share_one_step_and_one_report(scheduler):
    worker = await scheduler.toy()
    worker.order(place(1, PROMPT), place(2, OTHER))
    await worker.run_batch((1, 0, 50), (2, 0, 10))
    worker.order(grant(1), grant(2), batch((2, 10, 50)))
    assert await worker.answer(1) == expected()
    assert await worker.answer(2) == expected(OTHER)
    mixed = worker.reports[1]
    assert list(mixed.attempts) == [1, 2]
    step = mixed.step
    assert (step.decodes, step.context_tokens, step.chunk_tokens) == (1, 51, 40)
    assert step.chunk_pairs == 40 * (10 + 40 / 2)


async def test_a_sequence_steps_only_as_far_as_its_grant(scheduler):
    worker = await scheduler.toy()
    worker.order(place(1, PROMPT), grant(1, 53), batch((1, 0, 50)))
    await worker.until(lambda: len(worker.tokens[1]) == 4)
    await worker.settle()
    assert worker.tokens[1] == expected()[:4]
    worker.order(grant(1))
    assert await worker.answer(1) == expected()


async def test_an_early_grant_does_not_decode_the_last_prompt_token(scheduler):
    worker = await scheduler.toy()
    worker.order(place(1, PROMPT), grant(1))
    await worker.run_batch((1, 0, 49))
    await worker.settle()
    assert worker.tokens[1] == []


async def test_a_stop_token_ends_the_answer_in_the_same_report(scheduler):
    worker = await scheduler.toy()
    worker.order(*whole(1, PROMPT, stop_token_ids=[expected()[2]]))
    assert await worker.answer(1) == expected()[:3]
    last = worker.reports[-1]
    assert (len(last.token_ids), len(last.updates)) == (1, 1)


async def test_a_resumed_answer_keeps_its_seed_and_counts_from_the_prompt(scheduler):
    worker = await scheduler.toy()
    answer = expected(temperature=1, seed=-7)
    worker.order(place(1, PROMPT, answer=answer[:5], temperature=1, seed=-7))
    worker.order(batch((1, 0, 55)), grant(1))
    assert await worker.answer(1) == answer[5:]


async def test_logprobs_come_for_those_who_ask_and_penalties_survive_a_resume(scheduler):
    worker = await scheduler.toy()
    options = {"presence_penalty": 1, "frequency_penalty": 0.5, "repetition_penalty": 2}
    penalized = reference_logprobs(PROMPT, 60, ignore_eos=True, logprobs=3, **options)
    answer = [token_id for token_id, _ in penalized]
    assert answer != expected(max_tokens=60)
    resumed = place(2, PROMPT, 60, answer=answer[:20], logprobs=3, **options)
    worker.order(*whole(1, OTHER, 60), resumed, batch((2, 0, 70)), grant(2))
    assert await worker.answer(1) == expected(OTHER, 60)
    assert await worker.answer(2) == answer[20:]
    reported = [logprobs for report in worker.reports for logprobs in report.logprobs]
    for got, (token_id, want) in zip(reported, penalized[20:], strict=True):
        assert [c.token_id for c in (got.chosen, *got.top)] == [token_id, *want.top_token_ids]
        assert [c.logprob for c in (got.chosen, *got.top)] == pytest.approx(
            [want.chosen, *want.top]
        )


async def test_a_cached_prefix_is_not_computed_again(scheduler):
    worker = await scheduler.toy()
    worker.order(*whole(1, PROMPT))
    await worker.answer(1)
    worker.order(place(2, PROMPT), grant(2))
    assert await worker.run_batch((2, 0, 20)) == ([48], [0])
    assert await worker.run_batch((2, 20, 50)) == ([50], [2])
    assert await worker.answer(2) == expected()


async def test_an_equal_prompt_never_reads_blocks_that_are_not_yet_written(scheduler):
    worker = await scheduler.toy(kv_tokens=5 * 16)  # three shared blocks, and one of each's own
    worker.order(place(1, PROMPT), place(2, PROMPT), grant(1), grant(2))
    assert await worker.run_batch((1, 0, 40), (2, 32, 50)) == ([40, 32], [40, 0])
    assert await worker.run_batch((1, 40, 50), (2, 32, 50)) == ([50, 50], [10, 18])
    assert await worker.answer(1) == await worker.answer(2) == expected()


async def test_a_prefix_that_was_just_evicted_is_skipped_and_then_computed(scheduler):
    worker = await scheduler.toy(kv_tokens=5 * 16)
    for attempt, prompt in enumerate([PROMPT, OTHER]):
        worker.order(*whole(attempt, prompt))
        await worker.answer(attempt)
    worker.order(place(2, PROMPT), grant(2))
    assert await worker.run_batch((2, 48, 50)) == ([16], [0])  # only the head is left
    assert await worker.run_batch((2, 16, 50)) == ([50], [34])
    assert await worker.answer(2) == expected()


async def test_pause_skips_the_chunks_ordered_before_it_and_no_later_ones(scheduler):
    worker = await scheduler.toy()
    worker.order(
        place(1, PROMPT), grant(1), batch((1, 0, 20)), pb.Order(pause=1), batch((1, 0, 50))
    )
    await worker.next_update(1, "PAUSED")
    await worker.until(lambda: len(worker.batches) == 2)
    await worker.settle()
    assert [list(done.fresh) for done in worker.batches[:2]] == [[0], [50]]
    assert worker.tokens[1] == expected()[:1]  # the grant is gone


@pytest.mark.parametrize("computed", [0, 20, 49, 50])
async def test_a_paused_sequence_survives_a_swap_while_its_blocks_are_reused(scheduler, computed):
    worker = await scheduler.toy(kv_tokens=4 * 16)
    worker.order(place(1, PROMPT))
    await worker.run_batch((1, 0, computed))
    worker.order(pb.Order(pause=1), pb.Order(swap_out=1), grant(1))
    await worker.next_update(1, "PAUSED")
    assert (await worker.next_update(1, "SWAPPED_OUT")).copied_tokens == computed
    worker.order(*whole(2, OTHER))
    assert await worker.answer(2) == expected(OTHER)
    worker.order(pb.Order(swap_in=1), batch((1, computed, 50)))
    assert (await worker.next_update(1, "SWAPPED_IN")).copied_tokens == computed
    assert await worker.answer(1) == expected()


async def test_swapping_in_leaves_a_shared_block_that_another_has_filled_further(scheduler):
    worker = await scheduler.toy()
    worker.order(place(1, PROMPT), place(2, PROMPT))
    await worker.run_batch((1, 0, 20))
    worker.order(pb.Order(swap_out=1))
    await worker.run_batch((2, 16, 28))
    worker.order(pb.Order(swap_in=1), batch((2, 28, 50)), grant(2))
    assert await worker.answer(2) == expected()


async def test_swapping_in_never_writes_a_begun_block_that_a_step_may_be_filling(scheduler):
    worker = await scheduler.toy()
    worker.order(place(1, PROMPT))
    await worker.run_batch((1, 0, 20))
    worker.order(pb.Order(swap_out=1))
    await worker.next_update(1, "SWAPPED_OUT")
    worker.order(place(2, PROMPT), pb.Order(swap_in=1), grant(1))
    assert await worker.run_batch((1, 20, 50)) == ([16], [0])
    await worker.next_update(1, "SWAPPED_IN")
    worker.order(batch((1, 16, 50)))
    assert await worker.answer(1) == expected()


async def test_a_chunk_waits_for_the_step_that_is_writing_its_prefix(scheduler):
    worker = await scheduler.toy(toy_step_ms=20)
    worker.order(*whole(3, OTHER), place(1, PROMPT), place(2, PROMPT), grant(2))
    worker.order(batch((1, 0, 48)), batch((2, 48, 50)))
    assert await worker.answer(2) == expected()
    assert [list(done.fresh) for done in worker.batches] == [[50], [48], [2]]


@pytest.mark.parametrize("overlap", [True, False])
async def test_answers_that_stop_early_keep_the_logprobs_of_the_others_in_line(scheduler, overlap):
    worker = await scheduler.toy(toy_step_ms=3, overlap=overlap)
    stopping = place(1, PROMPT, logprobs=0, stop_token_ids=[expected()[3]])
    worker.order(stopping, place(2, OTHER, logprobs=0), grant(1), grant(2))
    worker.order(batch((1, 0, 50), (2, 0, 50)))
    assert [await worker.answer(1), await worker.answer(2)] == [expected()[:4], expected(OTHER)]
    for report in worker.reports:
        assert [logprobs.chosen.token_id for logprobs in report.logprobs] == report.token_ids


async def test_orders_for_an_attempt_that_has_ended_are_ignored(scheduler):
    worker = await scheduler.toy()
    worker.order(place(1, PROMPT), batch((1, 0, 50)), pb.Order(release=1))
    worker.order(pb.Order(pause=1), pb.Order(swap_out=1), pb.Order(release=1), grant(1))
    await worker.next_update(1, "RELEASED")
    await worker.until(lambda: worker.batches)
    await worker.settle()
    assert list(worker.batches[0].computed) == [0]
    assert worker.updates[1] == worker.tokens[1] == []


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ([], "has 0 tokens"),
        ([257], "from 0 to 256"),
        ([1] * 32_768, "1 to 32767"),
        ([1] * 99, "KV"),
    ],
)
async def test_a_sequence_that_cannot_run_fails_alone(scheduler, prompt, cause):
    worker = await scheduler.toy(kv_tokens=8 * 16)
    worker.order(*whole(1, PROMPT), *whole(2, prompt))
    assert cause in (await worker.next_update(2, "FAILED")).error
    assert await worker.answer(1) == expected()


@pytest.mark.parametrize("encode", [(0,), ()])
async def test_an_encoder_span_may_be_split_between_chunks(scheduler, encode):
    worker = await scheduler.toy()
    spans = [(10, 25, b"an image")]
    worker.order(place(1, PROMPT, spans=spans), grant(1))
    worker.order(batch((1, 0, 10)), batch((1, 10, 20, *encode)), batch((1, 20, 50)))
    assert await worker.answer(1) == expected(encoder_spans=spans)


async def test_a_lost_stream_drops_sequences_and_keeps_the_cache(scheduler):
    old = await scheduler.toy(toy_step_ms=1, kv_tokens=1024)
    old.order(*whole(1, PROMPT, 900))
    await old.until(lambda: old.tokens[1])
    old.cut()
    new = await scheduler.joined("toy")
    assert new.hello.instance == old.hello.instance
    assert list(new.hello.cached_blocks) == block_hashes(PROMPT)[::-1]
    new.order(grant(1), *whole(2, [7] * 1020, 2))  # it needs every block
    assert await new.answer(2) == expected([7] * 1020, 2)
    assert new.tokens[1] == new.updates[1] == []
