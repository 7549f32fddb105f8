"""A toy worker holds answers to their grammars, wherever they land and however slow one is."""

import asyncio
import json
import re
import threading

import pytest

from baton.v1 import worker_pb2 as pb
from baton.v1.common_pb2 import Choices, Grammar
from tests.support.fakes.worker_script import ScriptedScheduler, batch, grant, place, pull, whole
from worker_runtime.grammar import matchers
from worker_runtime.toy import EOS_TOKEN_ID, ToyModel, reference_answer, reference_logprobs

PROMPT = list(range(50))
OTHER = list(range(100, 150))
PATTERN = "([a-m][0-9][N-Z]){10}"  # each token's place decides what it may be
CYCLE = Grammar(regex=PATTERN)
COSTLY = Grammar(regex=PATTERN + "!")
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 9}, "size": {"enum": [1, "big"]}},
    "required": ["name", "size"],
    "additionalProperties": False,
}
WIDE = {"type": "object", "properties": {f"k{i}": {"const": i} for i in range(700)}}
STOP = {"stop_token_ids": [EOS_TOKEN_ID]}
both_ways = pytest.mark.parametrize("overlap", [True, False])


def expected(grammar, prompt=PROMPT, **more):
    return reference_answer(prompt, 200, grammar=grammar, **more)


def text_of(answer):
    assert answer[-1] == EOS_TOKEN_ID
    return bytes(answer[:-1]).decode()


async def start(worker, attempt, grammar, prompt=PROMPT, answer=(), **more):
    """Orders the last token again until it has been computed, as the scheduler does."""
    worker.order(place(attempt, prompt, 200, answer=answer, grammar=grammar, **STOP | more))
    computed, length = 0, len(prompt) + len(answer)
    while not (worker.tokens[attempt] or worker.updates[attempt]):
        [computed], _ = await worker.run_batch((attempt, computed, length))


async def run(worker, attempt, grammar, **more):
    await start(worker, attempt, grammar, **more)
    worker.order(grant(attempt))
    return await worker.answer(attempt)


@pytest.fixture
async def scheduler():
    async with ScriptedScheduler() as scripted:
        yield scripted


class Gate:
    """Holds COSTLY's masks back, from the one for some token on."""

    def __init__(self):
        self.at = 0
        self.reached, self.open = threading.Event(), threading.Event()

    def holds(self):
        self.at -= 1
        return self.at < 0


@pytest.fixture
def gate(monkeypatch):
    gate, next_mask = Gate(), matchers.Matcher.next_mask

    def held(matcher):
        on_a_worker = threading.current_thread() is not threading.main_thread()
        if on_a_worker and matcher.key == matchers._key_of(COSTLY) and gate.holds():
            gate.reached.set()
            gate.open.wait()
        return next_mask(matcher)

    monkeypatch.setattr(matchers.Matcher, "next_mask", held)
    yield gate
    gate.open.set()


@both_ways
async def test_each_kind_of_grammar_holds_beside_the_others_and_a_plain_answer(scheduler, overlap):
    worker = await scheduler.toy(overlap=overlap, toy_step_ms=2)
    texts = ['say "é"', "a\\b\n", "no"]
    grammars = [
        Grammar(json_schema=json.dumps(SCHEMA)),
        CYCLE,
        Grammar(choices=Choices(texts=texts)),
        Grammar(lark='start: "(" start ")" | "x"'),
    ]
    for attempt, grammar in enumerate(grammars, 1):
        await start(worker, attempt, grammar, temperature=1, seed=attempt)
    worker.order(*whole(5, OTHER, 30), *map(grant, range(1, 5)))
    answers = [await worker.answer(attempt) for attempt in range(1, 6)]
    assert answers.pop() == reference_answer(OTHER, 30, ignore_eos=True)
    assert answers == [expected(g, temperature=1, seed=i) for i, g in enumerate(grammars, 1)]
    value, cycle, choice, nested = map(text_of, answers)
    assert len(json.loads(value)["name"]) <= 9 and json.loads(value)["size"] in (1, "big")
    assert re.fullmatch(PATTERN, cycle) and choice in texts
    assert nested == "(" * (len(nested) // 2) + "x" + ")" * (len(nested) // 2)


async def test_it_goes_on_after_a_hand_off_a_swap_and_a_recompute(scheduler):
    first, second = await scheduler.toy("first"), await scheduler.toy("second")
    await start(first, 1, CYCLE)
    second.order(place(2, PROMPT, 200, answer=first.tokens[1], grammar=CYCLE, **STOP))
    second.order(pull(2, first.hello.kv_address, 1, 50), grant(2, 57))
    await second.next_update(2, "PULLED")
    await second.until(lambda: len(second.tokens[2]) == 7)
    second.order(pb.Order(swap_out=2), pb.Order(swap_in=2), grant(2, 63))
    await second.until(lambda: len(second.tokens[2]) == 13)
    so_far = first.tokens[1] + second.tokens[2]
    assert so_far + await run(first, 3, CYCLE, answer=so_far) == expected(CYCLE)


@both_ways
@pytest.mark.parametrize("at", [0, 7], ids=["compiling", "decoding"])
async def test_a_costly_grammar_sits_out_while_others_finish(scheduler, gate, overlap, at):
    gate.at = at
    worker = await scheduler.toy(overlap=overlap, toy_step_ms=1, grammar_timeout_s=600)
    if at:
        await start(worker, 1, COSTLY, logprobs=1)
    else:
        worker.order(place(1, PROMPT, 200, grammar=COSTLY, logprobs=1, **STOP))
        assert await worker.run_batch((1, 0, 50)) == ([49], [49])
        assert await worker.run_batch((1, 49, 50)) == ([49], [0])
    await start(worker, 2, CYCLE, OTHER)
    worker.order(grant(1), grant(2), *whole(3, OTHER, 40))
    assert await worker.answer(2) == expected(CYCLE, OTHER)
    assert await worker.answer(3) == reference_answer(OTHER, 40, ignore_eos=True)
    assert await asyncio.to_thread(gate.reached.wait, 60)
    await worker.until(lambda: len(worker.tokens[1]) == at)
    assert await run(worker, 4, CYCLE) == expected(CYCLE)
    assert len(worker.tokens[1]) == at

    gate.open.set()
    while not worker.tokens[1]:
        await worker.run_batch((1, 49, 50))
    exact = reference_logprobs(PROMPT, 200, grammar=COSTLY, logprobs=1)
    assert await worker.answer(1) == [token_id for token_id, _ in exact]
    reported = [each.chosen.logprob for report in worker.reports for each in report.logprobs]
    assert reported == pytest.approx([logprobs.chosen for _, logprobs in exact])


async def test_a_waiting_sequence_can_be_released(scheduler, gate):
    worker = await scheduler.toy()
    worker.order(*whole(1, PROMPT, grammar=COSTLY), batch((1, 49, 50)), pb.Order(release=1))
    await worker.next_update(1, "RELEASED")
    gate.open.set()
    assert await run(worker, 2, COSTLY) == expected(COSTLY)


@pytest.mark.parametrize("at", [0, 7], ids=["compiling", "decoding"])
async def test_one_that_takes_too_long_fails_by_name(scheduler, gate, at):
    gate.at = at
    worker = await scheduler.toy(grammar_timeout_s=0.5)
    await start(worker, 1, COSTLY)
    worker.order(grant(1))
    update = await worker.next_update(1, "FAILED")
    assert update.invalid and "too complex" in update.error and "0.5 s" in update.error


async def test_what_cannot_be_served_is_invalid_and_quotes_no_answer(scheduler):
    worker = await scheduler.toy()
    cases = [
        (Grammar(json_schema="{"), {}, "is not JSON"),
        (Grammar(json_schema='{"type": "colour"}'), {}, "Invalid type: colour"),
        (Grammar(regex="(a"), {}, "the grammar is invalid"),
        (Grammar(lark="start: missing"), {}, "unknown name"),
        (Grammar(), {}, "the grammar is invalid"),
        (Grammar(json_schema=json.dumps(WIDE)), {"answer": b'{"k0": 0, "k1": 1'}, "too complex"),
        (CYCLE, {"answer": b"a1~"}, "^the answer so far does not fit the grammar$"),
        (None, {"logit_bias": {257: 1}}, "from 0 to 256"),
    ]
    for attempt, (grammar, more, cause) in enumerate(cases, 1):
        await start(worker, attempt, grammar, **more)
        worker.order(grant(attempt))
        update = await worker.next_update(attempt, "FAILED")
        assert update.invalid and re.search(cause, update.error), update


async def test_a_stop_token_may_end_only_a_complete_answer(scheduler):
    worker = await scheduler.toy()
    more = {"stop_token_ids": [ord("#"), EOS_TOKEN_ID], "logit_bias": {ord("#"): 100}}
    assert re.fullmatch(
        rb"[a-z]{3}#", bytes(await run(worker, 1, Grammar(regex="[a-z]{3,}"), **more))
    )


async def test_with_ignore_eos_end_tokens_follow_the_text_also_after_a_resume(scheduler):
    worker = await scheduler.toy()
    grammar, ends = Grammar(regex="ok+"), {"stop_token_ids": [], "logit_bias": {EOS_TOKEN_ID: 100}}
    answer = await run(worker, 1, grammar, **ends)
    assert answer == [*b"ok", *[EOS_TOKEN_ID] * 198]
    assert await run(worker, 2, grammar, answer=answer[:190], stop_token_ids=[]) == answer[190:]


async def test_a_step_that_fails_is_run_again_with_its_masks(scheduler, monkeypatch):
    steps, read = iter(range(1000)), ToyModel._read
    monkeypatch.setattr(ToyModel, "_read", lambda *given: 1 / (next(steps) != 9) and read(*given))
    worker = await scheduler.toy(toy_step_ms=2)
    assert await run(worker, 1, CYCLE) == expected(CYCLE)


async def test_one_whose_masks_all_take_long_fails_by_name(scheduler, monkeypatch):
    def dear(matcher):
        matcher.cpu_s += 50
        return next_mask(matcher)

    next_mask = matchers.Matcher.next_mask
    monkeypatch.setattr(matchers.Matcher, "next_mask", dear)
    worker = await scheduler.toy(grammar_timeout_s=300)
    await start(worker, 1, CYCLE)
    worker.order(grant(1))
    update = await worker.next_update(1, "FAILED")
    assert update.invalid and "10 ms of CPU a token, and 300 s more" in update.error
    assert len(worker.tokens[1]) == 6
