"""Rate limits over real gRPC, on a clock that moves only when a test moves it."""

import asyncio
import contextlib
import re
from array import array
from dataclasses import dataclass

import grpc
import pytest
from grpc import StatusCode

from baton.client import BatonError, Client
from baton.v1 import scheduler_pb2 as pb
from baton.v1.worker_pb2 import UPDATE_KIND_FINISHED, Relayed
from scheduler_svc.core.settings import CoreSettings, TenantSettings
from scheduler_svc.server import limits
from scheduler_svc.server.requests import rate_limiter
from scheduler_svc.server.settings import ModelEntry
from tests.support.fakes.scripted_server import Server
from tests.support.rigs.secured import ACME, KEYS, configured
from tests.support.rigs.server_rig import ask, serving, until

OK, INVALID, EXHAUSTED = StatusCode.OK, StatusCode.INVALID_ARGUMENT, StatusCode.RESOURCE_EXHAUSTED


@dataclass
class Clock:
    now_s: float = 1000.0


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(rate_limiter, "monotonic", lambda: clock.now_s)
    monkeypatch.setattr(rate_limiter, "SETTLE_EVERY_S", 0.005)
    return clock


def limited(requests=100, tokens=1000, **values):
    """The tenant with no name has these limits."""
    settings = TenantSettings(requests_per_minute=requests, tokens_per_minute=tokens)
    return serving(tenants={"": settings}, **values)


def sized(prompt_tokens, max_tokens=1, **values):
    return ask(b"a" * prompt_tokens, max_tokens=max_tokens, **values)


async def left(rig, **values) -> tuple[int, int]:
    """Requests and tokens, as told to a request that is refused for needing more than are left."""
    probe = sized(1, resume={"token_ids": [97] * 10**4}, max_tokens=10**7, model="echo", **values)
    answer = await rig.many().run(probe)
    assert answer.code is EXHAUSTED, "nothing is used"
    return answer.ended.rate_limits.requests.remaining, answer.ended.rate_limits.tokens.remaining


async def leaves(rig, expected, **values):
    with contextlib.suppress(TimeoutError):
        await until(lambda: _is(left(rig, **values), expected), timeout_s=20)
    assert await left(rig, **values) == expected


async def _is(awaitable, expected):
    return await awaitable == expected


async def test_one_limit_holds_over_all_calls_and_models_and_refills_evenly(clock):
    async with limited(requests=2, tokens=None) as rig:
        await rig.worker()
        await rig.worker("other", "mixed", "other")
        first = await rig.many().run(sized(5, model="echo"))
        second = await anext(aiter(rig.stub.Generate(sized(5, model="other"))))
        assert first.accepted.rate_limits == pb.RateLimits(
            requests={"limit": 2, "remaining": 1, "reset_ms": 30_000}
        )
        assert second.rate_limits.requests == pb.RateLimit(limit=2, remaining=0, reset_ms=60_000)

        many = rig.many()
        clock.now_s += 29
        refused = await many.run(sized(5, model="echo"))
        assert (refused.code, refused.ended.retry_after_ms) == (EXHAUSTED, 1000)
        assert refused.ended.message == (
            "tenant '' has reached its requests_per_minute of 2, and this needs 1; retry in 1 s"
        )
        unlimited = await many.run(sized(5, model="echo", tenant="another"))
        assert unlimited.code is OK and not unlimited.accepted.HasField("rate_limits")
        clock.now_s += 1
        assert (await many.run(sized(5, model="echo"))).code is OK


async def test_generate_gives_the_hint_and_the_limits_as_trailers():
    async with limited() as rig:
        await rig.worker()
        await rig.many().run(sized(800, 100))
        with pytest.raises(grpc.aio.AioRpcError) as refused:
            await anext(aiter(rig.stub.Generate(sized(150))))
    trailers = refused.value.trailing_metadata()
    assert (refused.value.code(), trailers["retry-after-ms"]) == (EXHAUSTED, "3000")
    assert pb.RateLimits.FromString(trailers["rate-limits-bin"]).tokens == pb.RateLimit(
        limit=1000, remaining=100, reset_ms=54_000
    )


async def test_both_clients_show_the_limits_on_the_stream_and_on_the_error(tmp_path):
    def ask_blocking(port):
        with Client(f"127.0.0.1:{port}", api_key=ACME) as client:
            stream = client.generate("hi", max_tokens=1)
            stream.result()
            with pytest.raises(BatonError) as refused:
                client.generate("hi").result()
        return stream.rate_limits, refused.value

    async with configured(tmp_path, **KEYS, tenants={"acme": {"requests_per_minute": 2}}) as rig:
        await rig.worker()
        stream = rig.client(ACME).generate("hi", max_tokens=1, tenant="somebody else")
        await stream.result()
        rate_limits, error = await asyncio.to_thread(ask_blocking, rig.port)
    assert (stream.rate_limits.requests.remaining, rate_limits.requests.remaining) == (1, 0)
    assert (error.code, error.retry_after_s, error.rate_limits) == (EXHAUSTED, 30, rate_limits)


@pytest.mark.parametrize("prompt", [b"a" * 1001, "a" * 1001, "a" * 9000])
async def test_a_prompt_that_could_never_fit_is_refused_for_good_and_costs_nothing(prompt):
    async with limited() as rig:
        await rig.worker()
        answer = await rig.many().run(ask(prompt))
        assert (answer.code, answer.ended.retry_after_ms) == (INVALID, 0)
        assert f"{len(prompt):,} tokens, and tenant '' has a tokens_per_minute of 1,000" in (
            answer.ended.message
        )
        whole = await rig.many().run(sized(1000))
        assert (whole.code, whole.accepted.rate_limits.requests.remaining) == (OK, 99)


async def test_text_is_held_to_its_real_count():
    async with limited() as rig:
        await rig.worker()
        many = rig.many()
        answer = await many.run(ask("a" * 600, max_tokens=10))  # estimated at 151
        assert answer.accepted.rate_limits.tokens.remaining == 400
        refused = await many.run(ask("a" * 600, max_tokens=10))
        assert (refused.code, refused.ended.retry_after_ms) == (EXHAUSTED, 12_600)
        assert await left(rig) == (99, 390)


async def test_an_answer_is_charged_as_it_is_written_and_its_debt_is_waited_out(clock):
    async with limited() as rig:
        worker, many = await rig.worker(steps=50), rig.many()
        handle = await many.open(sized(940, 100), tokens=50)
        await leaves(rig, (99, 10))
        worker.allow()
        assert len((await many.result(handle)).token_ids) == 100
        assert (await many.run(sized(10))).ended.retry_after_ms == 3000
        clock.now_s += 3
        assert (await many.run(sized(10))).code is OK


async def test_a_request_that_is_refused_shed_or_cancelled_while_it_waits_costs_nothing():
    async with limited(max_waiting_requests=1, max_tenant_waiting_requests=1) as rig:
        await rig.worker(steps=1, max_sequences=1, ignore=["pause", "release"])
        many = rig.many()
        await many.open(sized(10, 50, priority=-9), tokens=1)
        shed = await many.open(sized(200, priority=5))
        cancelled = await many.open(sized(300))
        full = await many.run(sized(50, priority=5))
        assert (await many.result(shed)).code is full.code is EXHAUSTED
        assert not full.ended.HasField("rate_limits")
        assert (await many.run(sized(50, model="nope"))).code is StatusCode.NOT_FOUND
        assert (await many.run(ask([999]))).code is INVALID
        await many.send(cancels=[cancelled])
        await many.result(cancelled)
        await leaves(rig, (99, 989))


async def test_a_request_that_has_waited_over_a_minute_refunds_nothing_to_newer_ones(clock):
    async with limited(models={"echo": ModelEntry()}) as rig:
        many = rig.many()
        parked = await many.open(sized(1000))
        clock.now_s += 61
        await many.open(sized(900))
        await many.send(cancels=[parked])
        await many.result(parked)
        assert await left(rig) == (99, 100)


async def test_an_early_finish_is_charged_for_all_that_was_written(monkeypatch):
    monkeypatch.setattr(rate_limiter, "SETTLE_EVERY_S", 3600)
    async with limited() as rig:
        await rig.worker(steps=200)
        many, prompt = rig.many(), array("i", [97] * 10).tobytes()
        digest = (await rig.stub.ListModels(pb.ListModelsRequest())).models[0].text_digest
        request = ask(packed_prompt=prompt, front_end={"text_digest": digest}, max_tokens=500)
        handle = await many.open(request, tokens=200)
        await many.send(finishes=[pb.Finish(handle=handle, output_tokens=0)])
        assert (await many.result(handle)).code is OK
        assert await left(rig) == (99, 790)


async def passed_through(rig, body_bytes, prompt_tokens):
    server, many = await Server.join(rig, passthrough=True), rig.many()
    body = {"path": "/v1/completions", "body": b" " * body_bytes, "prompt_tokens": prompt_tokens}
    handle = await many.open(ask(passthrough=body, max_tokens=50))
    return server, many, handle, (await server.order("place")).attempt


@pytest.mark.parametrize("estimate", [1, 900, 1500])
async def test_a_passthrough_is_settled_to_its_servers_count(estimate):
    async with limited() as rig:
        server, many, handle, attempt = await passed_through(rig, 100, estimate)
        reply = {"status": 200, "data": b"x"}
        server.say(
            relayed=[Relayed(attempt=attempt, reply=reply, output_tokens=7, prompt_tokens=300)]
        )
        server.end(attempt, UPDATE_KIND_FINISHED)
        await many.result(handle)
        assert await left(rig) == (99, 693)


async def test_a_caller_that_leaves_before_the_servers_count_is_charged_by_its_body():
    async with limited() as rig:
        _, many, handle, _ = await passed_through(rig, 2000, 1)
        await many.send(cancels=[handle])
        await many.result(handle)
        assert await left(rig) == (99, 500)


async def test_a_passthrough_that_its_server_refuses_costs_nothing():
    async with limited() as rig:
        server, many, handle, attempt = await passed_through(rig, 100, 900)
        server.relay(attempt, b"no", status=400)
        server.end(attempt, UPDATE_KIND_FINISHED)
        await many.result(handle)
        rate_limits = many.answers[await many.open(sized(1))].accepted.rate_limits
        assert (rate_limits.requests.remaining, rate_limits.tokens.remaining) == (99, 999)


def resumed(received, prompt=b"ab" * 300, **values):
    resume = {"token_ids": list(received)}
    return ask(prompt, **{"request_id": "r", "max_tokens": 50, "resume": resume} | values)


async def break_off(rig, many):
    many.call.cancel()
    await rig.idle()


@pytest.mark.parametrize("prompt", [b"ab" * 300, "ab" * 300])
@pytest.mark.parametrize("noticed", [True, False])
async def test_an_honest_resume_is_neither_refused_nor_charged_again(prompt, noticed):
    async with limited(requests=1) as rig:
        worker, many = await rig.worker(steps=20), rig.many()
        await many.open(ask(prompt, request_id="r", max_tokens=50), tokens=20)
        if noticed:
            await break_off(rig, many)
        again = rig.many()
        handle = await again.open(resumed(b"ab" * 7, prompt))  # six tokens were lost on the way
        worker.allow()
        assert (await again.result(handle)).ended.usage.output_tokens == 50
        assert await left(rig) == (0, 350)
        assert (await again.run(resumed(b"ab" * 7, prompt))).code is EXHAUSTED


@pytest.mark.parametrize(
    "claim",
    [
        resumed(b"ab", request_id="another"),
        resumed(b"ab", b"ba" * 300),
        resumed(b"ab", max_tokens=5000),
        resumed(b"xy"),
        resumed(b"ab" * 11),
    ],
)
async def test_a_resume_of_anything_else_is_a_new_request(claim):
    async with limited(requests=1) as rig:
        await rig.worker(steps=20)
        many = rig.many()
        await many.open(resumed(b""), tokens=20)
        await break_off(rig, many)
        assert (await rig.many().run(claim)).code is EXHAUSTED


async def test_resumed_tokens_that_were_not_written_here_are_charged():
    async with limited() as rig:
        await rig.worker()
        assert (await rig.many().run(resumed(b"x" * 49, b"a"))).code is OK
        assert await left(rig) == (99, 949)


async def test_a_resume_that_writes_another_answer_is_charged_as_one():
    async with limited() as rig:
        server = await Server.join(rig)
        for text in (b"one", b"two"):
            many = rig.many()
            handle = await many.open(resumed(b"", b"a" * 100))
            attempt = (await server.order("place")).attempt
            server.say(attempts=[attempt] * 3, token_ids=text)
            await until(lambda: many.answers[handle].token_ids)  # noqa: B023
            many.call.cancel()
            assert await server.order("release") == attempt
        assert await left(rig) == (98, 794)


async def test_resumes_that_each_write_another_answer_are_refused_in_the_end():
    async with limited(requests=1) as rig:
        server = await Server.join(rig, slots=16)
        for token_id in range(97, 98 + limits.MAX_FREE_RESUMES):
            many = rig.many()
            handle = await many.open(resumed(b"", b"a"))
            attempt = (await server.order("place")).attempt
            server.say(attempts=[attempt], token_ids=[token_id])
            await until(lambda: many.answers[handle].token_ids)  # noqa: B023
            many.call.cancel()
            assert await server.order("release") == attempt
        assert (await rig.many().run(resumed(b"", b"a"))).code is EXHAUSTED


async def test_only_so_many_resumes_are_free():
    async with limited(requests=1, models={"echo": ModelEntry()}) as rig:
        many = rig.many()
        for _ in range(1 + limits.MAX_FREE_RESUMES):
            await many.open(resumed(b""))
        assert (await many.run(resumed(b""))).code is EXHAUSTED


async def test_a_batch_gets_what_other_requests_leave_and_never_causes_their_refusal(clock):
    async with limited(requests=10, tokens=None) as rig:
        await rig.worker()
        many, lines = rig.many(), []
        for _ in range(20):  # four minutes, in which the other requests use half of the limit
            lines.append(0)
            while (answer := await many.run(sized(5, batch_id="b"))).code is OK:
                lines[-1] += 1
            assert answer.code is EXHAUSTED and answer.ended.retry_after_ms
            assert (await many.run(sized(5))).code is OK
            clock.now_s += 12
        assert lines == [10] + [1] * 19


@pytest.mark.parametrize(
    "long_line",
    [
        [sized(300, batch_id="long")],
        [sized(1000, batch_id="long")],
        [ask("a" * 300, max_tokens=1, batch_id="long")],  # four times its estimate
        [sized(100, batch_id="long", choice={"group": "g", "index": index}) for index in range(3)],
    ],
    ids=["tokens", "the whole limit", "text", "choices"],
)
async def test_batches_take_turns_however_long_their_lines_are(clock, long_line):
    async with limited(requests=None) as rig:
        await rig.worker()
        many, turns = rig.many(), ""
        await many.run(sized(999))
        while turns.count("L") < 3 and clock.now_s < 1400:
            for name, line in (("s", [sized(20, batch_id="short")]), ("L", long_line)):
                codes = {(await many.result(each)).code for each in await many.start(*line)}
                assert codes in ({OK}, {EXHAUSTED})
                turns += name * (codes == {OK})
            clock.now_s += 3
        assert re.fullmatch("(ss?L){3}", turns)  # a second short one may come when none waits


async def test_a_passthrough_that_is_admitted_ends_its_batchs_turn(clock):
    body = {"path": "/v1/completions", "body": b"{}", "prompt_tokens": 500}
    line = ask(passthrough=body, max_tokens=1, batch_id="long")
    async with limited(requests=None) as rig:
        await Server.join(rig, passthrough=True)
        many = rig.many()
        await many.open(line)
        assert (await many.run(line)).code is EXHAUSTED
        clock.now_s += 15
        await many.open(line)
        await many.open(ask(passthrough=body | {"prompt_tokens": 9}, max_tokens=1, batch_id="next"))


async def test_a_batchs_lines_reserve_room_for_their_answers():
    async with limited() as rig:
        worker, many = await rig.worker(steps=0), rig.many()
        handles = await many.start(*[sized(10, 240, batch_id="b")] * 5)
        assert (await many.result(handles[-1])).code is EXHAUSTED
        worker.allow()
        assert [(await many.result(handle)).code for handle in handles[:4]] == [OK] * 4
        assert await left(rig, batch_id="b") == (96, 0)
        assert (await many.run(sized(1000))).code is OK


async def test_the_choices_of_a_batchs_line_reserve_no_more_than_fits_together():
    async with limited() as rig:
        await rig.worker(steps=0)
        many = rig.many()
        choices = ({"group": "g", "index": index} for index in range(8))
        handles = await many.start(*(sized(10, 240, batch_id="b", choice=each) for each in choices))
        last = many.answers[handles[-1]]
        await until(lambda: last.accepted or last.ended)
        assert last.accepted.rate_limits.requests.remaining == 92


async def test_a_batchs_line_of_nearly_the_whole_limit_runs():
    async with limited() as rig:
        await rig.worker()
        assert (await rig.many().run(ask("a" * 990, max_tokens=200, batch_id="b"))).code is OK


async def test_a_reload_changes_the_limits_and_keeps_what_was_used(tmp_path):
    async with configured(tmp_path, tenants={"": {"tokens_per_minute": 1000}}) as rig:
        await rig.worker()
        await rig.many().run(sized(599))
        rig.rewrite(tenants={"": {"tokens_per_minute": 2000}})
        await leaves(rig, (0, 1400))
        rig.rewrite()
        await until(lambda: _is_unlimited(rig))
        rig.rewrite(tenants={"": {"tokens_per_minute": 700}})
        await until(lambda: _is(_code(rig, sized(701, model="nope")), INVALID))
        assert await left(rig) == (0, 100)


async def _code(rig, request):
    return (await rig.many().run(request)).code


async def _is_unlimited(rig):
    return await _code(rig, sized(5000, model="nope")) is StatusCode.NOT_FOUND


def test_only_tenants_with_limits_take_memory():
    def settings(name):
        tenants = {name: TenantSettings(requests_per_minute=5), "free": TenantSettings(weight=2)}
        return CoreSettings(tenants=tenants)

    limiter = rate_limiter.RateLimiter(settings("first"), lambda *_: None)
    for number in range(100):
        limiter.reconfigure(settings(f"tenant {number}"))
    assert [*limiter.accounts] == ["tenant 99"]
