"""An answer that was cut off goes on where its client says."""

import pytest
from grpc import StatusCode

from baton.v1 import scheduler_pb2 as pb
from tests.support.fakes.echo_worker import EOS
from tests.support.rigs.server_rig import ask, serving, until


def resumed(request, token_ids=(), text="", weights="v1"):
    resume = {"token_ids": list(token_ids), "text_bytes": len(text.encode()), "weights": weights}
    request = pb.GenerateRequest.FromString(request.SerializeToString())
    request.resume.CopyFrom(pb.Resume(**resume))
    return request


@pytest.mark.parametrize(
    "request_",
    [
        ask("é€ EN END!", stop=["END"]),
        ask("é€ EN", stop=["END"], max_tokens=9),
        ask([0xC3, 0xA9, 97, 0xC3, EOS]),
    ],
)
async def test_a_cut_after_any_token_and_any_text_gives_the_same_answer(request_):
    async with serving() as rig:
        await rig.worker()
        many = rig.many()
        handle = await many.open(request_, tokens=1, credit_tokens=1)
        whole, cuts = many.answers[handle], [([], "")]
        while True:
            cuts += [(list(whole.token_ids), whole.text), (list(whole.token_ids), "")]
            if whole.ended:
                break
            await many.send(credits=[pb.Credit(handle=handle, tokens=1)])
            await until(lambda had=cuts[-1][0]: len(whole.token_ids) > len(had) or whole.ended)
        for token_ids, text in cuts:
            rest = await many.run(resumed(request_, token_ids, text))
            assert (token_ids + rest.token_ids, text + rest.text) == (whole.token_ids, whole.text)
            assert rest.ended.finish_reason == whole.ended.finish_reason
            assert rest.ended.usage == whole.ended.usage
    assert len(cuts) > 10


async def test_an_answer_that_had_ended_reaches_no_worker():
    async with serving() as rig:
        worker = await rig.worker()
        answer = await rig.many().run(resumed(ask("ab", max_tokens=3), b"aba", "a"))
    assert (answer.token_ids, answer.text, worker.places) == ([], "ba", [])
    assert answer.ended.finish_reason == pb.FINISH_REASON_LENGTH


async def test_resuming_a_live_id_replaces_the_old_call():
    request = ask("abc", request_id="r", max_tokens=6)
    async with serving() as rig:
        worker = await rig.worker(steps=2)
        old, new = rig.many(), rig.many()
        first = await old.open(request, tokens=2)
        second = await new.open(resumed(request, b"a", "a"))
        worker.allow()
        assert (await old.result(first)).code is StatusCode.ABORTED
        assert (await new.result(second)).text == "bcabc"
        await rig.idle()


async def test_a_resumed_request_waits_for_its_model_while_another_is_known():
    async with serving() as rig:
        await rig.worker("first", model="other")
        many = rig.many()
        handle = await many.open(resumed(ask("ab", model="echo", max_tokens=3), b"a", "a"))
        await rig.worker("second")
        assert (await many.result(handle)).text == "ba"


async def test_an_answer_is_aborted_when_its_weights_are_gone():
    async with serving(max_wait_s=0.05) as rig:
        worker = await rig.worker()
        answer = await rig.many().run(resumed(ask("ab", max_tokens=3), b"a", "a", weights="v0"))
    assert (answer.code, worker.places) == (StatusCode.ABORTED, [])
    assert "v0" in answer.ended.message


@pytest.mark.parametrize("where", ["pending", "core"])
async def test_at_a_full_queue_a_resumed_request_gives_way_after_the_other_less_urgent(where):
    async with serving(max_waiting_requests=2) as rig:
        if where == "core":
            await rig.worker(max_sequences=1, steps=1)
            await rig.many().open(ask(b"running"), tokens=1)
        many = rig.many()
        again = await many.open(resumed(ask("ab", priority=9), b"a"))
        new = await many.open(ask("ab", priority=5))
        await many.open(ask("ab"))
        assert (await many.result(new)).code is StatusCode.RESOURCE_EXHAUSTED
        assert many.answers[again].ended is None
        await many.open(ask("ab"))
        assert (await many.result(again)).code is StatusCode.RESOURCE_EXHAUSTED
