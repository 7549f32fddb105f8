"""Requests that wait: for a worker, a model, a tokenizer or room. And how they leave."""

import asyncio
import threading

import grpc
import pytest
from grpc import StatusCode

from baton.text import Codec
from baton.v1 import scheduler_pb2 as pb
from baton.v1.scheduler_pb2_grpc import SchedulerServiceStub
from scheduler_svc.core.settings import TenantSettings
from scheduler_svc.server import limits
from scheduler_svc.server.settings import ModelEntry
from tests.support.rigs.server_rig import Many, ask, serving, until

LISTED = {"echo": ModelEntry(aliases=("parrot",))}


@pytest.mark.parametrize("models", [{}, LISTED])
async def test_requests_wait_for_the_first_worker_and_it_starts_the_most_urgent(models):
    async with serving(models=models) as rig:
        many = rig.many()
        prompts = {
            "ids-5": b"a",
            "text-9": "a",
            "text-1": "a" * 20_000,
            "ids-3": b"a",
            "text-4": "a",
        }
        handles = [
            await many.open(
                ask(p, request_id=name, priority=int(name[-1]), max_tokens=1, model="echo")
            )
            for name, p in prompts.items()
        ]
        order = ["text-1", "ids-3", "text-4", "ids-5", "text-9"]
        state = await rig.state()
        assert (state.ready, state.waiting, state.running) == (False, 5, 0)
        assert [request.request_id for request in state.requests] == order
        assert all("worker" in request.reason for request in state.requests)
        worker = await rig.worker(max_sequences=1)
        assert [(await many.result(handle)).text for handle in handles] == ["a"] * 5
    assert [place.request_id for place in worker.places] == order


@pytest.mark.parametrize("models", [{}, LISTED])
async def test_waiting_requests_are_checked_before_the_first_worker_sees_them(models):
    async with serving(models=models) as rig:
        many = rig.many()
        requests = [ask([257]), ask([1], stop_token_ids=[999]), ask([1], max_tokens=1)]
        handles = [await many.open(request) for request in requests]
        worker = await rig.worker()
        codes = [(await many.result(handle)).code for handle in handles]
    assert codes == [StatusCode.INVALID_ARGUMENT, StatusCode.INVALID_ARGUMENT, StatusCode.OK]
    assert len(worker.places) == 1


@pytest.mark.parametrize("prompt", ["text", b"ids"])
@pytest.mark.parametrize("where", ["no model", "no worker", "no room"])
async def test_a_waiting_request_leaves_when_it_times_out_or_is_cancelled(where, prompt):
    async with serving(models={} if where == "no model" else LISTED) as rig:
        many = rig.many()
        if where == "no room":
            await rig.worker(max_sequences=1, steps=0)
            await many.open(ask(b"running"))
        await many.open(ask(prompt, model="echo", request_id="head"))
        cancelled = await many.open(ask(prompt, model="echo"))
        await many.send(cancels=[cancelled])
        late = await many.run(ask(prompt, model="echo"), timeout_ms=20)
        with pytest.raises(grpc.aio.AioRpcError) as error:
            [_ async for _ in rig.stub.Generate(ask(prompt, model="echo"), timeout=0.05)]
        state = await rig.state(lambda state: state.waiting == 1)
        assert many.answers[cancelled].code is StatusCode.CANCELLED
    assert late.code is error.value.code() is StatusCode.DEADLINE_EXCEEDED
    assert state.requests[-1].request_id == "head"


@pytest.mark.parametrize("silent_s", [5, pytest.param(125, marks=pytest.mark.slow)])
async def test_a_silent_stream_stays_up_however_eagerly_its_client_pings(silent_s):
    async with serving() as rig:
        channel = grpc.aio.insecure_channel(
            f"127.0.0.1:{rig.port}",
            [("grpc.keepalive_time_ms", 1100), ("grpc.http2.max_pings_without_data", 0)],
        )
        async with channel:
            many = Many(SchedulerServiceStub(channel))
            handle = await many.open(ask("ab", max_tokens=3))
            await asyncio.sleep(silent_s)  # the silence is what is tested
            await rig.worker()
            assert (await many.result(handle)).text == "aba"


async def test_the_queue_timeout_spares_a_request_that_has_started():
    async with serving(queue_timeout_s=0.3) as rig:
        worker = await rig.worker(max_sequences=1, steps=1)
        many = rig.many()
        running = await many.open(ask(b"ab", max_tokens=4), tokens=1)
        late = await many.run(ask(b"cd"))
        worker.allow()
        assert (await many.result(running)).text == "abab"
    assert late.code is StatusCode.DEADLINE_EXCEEDED
    assert "--queue-timeout-s of 0.3" in late.ended.message


async def test_the_queue_timeout_spares_a_request_with_a_deadline_and_a_resumed_answer():
    async with serving(models=LISTED, queue_timeout_s=0.1) as rig:
        many = rig.many()
        patient = await many.open(ask(b"ab", max_tokens=2), timeout_ms=60_000)
        call = rig.stub.Generate(ask(b"ab", max_tokens=2), timeout=60)
        await call.read()
        again = ask(b"ab", max_tokens=2, seed=1, request_id="again", resume={"token_ids": b"a"})
        resumed = await many.open(again)
        assert (await many.run(ask(b"cd"))).code is StatusCode.DEADLINE_EXCEEDED
        await rig.worker()
        assert [(await many.result(h)).code for h in (patient, resumed)] == [StatusCode.OK] * 2
        while await call.read() is not grpc.aio.EOF:
            pass
        assert await call.code() is StatusCode.OK


@pytest.mark.parametrize("prompt", ["text", b"ids"])
@pytest.mark.parametrize("limit", ["max_waiting_requests", "max_tenant_waiting_requests"])
async def test_a_full_queue_makes_room_for_a_more_urgent_request(prompt, limit):
    async with serving(models=LISTED, **{limit: 2}) as rig:
        many = rig.many()
        handles = [await many.open(ask(prompt, priority=p, max_tokens=1)) for p in (20, 10, 0)]
        await rig.worker()
        codes = [(await many.result(handle)).code for handle in handles]
    assert codes == [StatusCode.RESOURCE_EXHAUSTED, StatusCode.OK, StatusCode.OK]


@pytest.mark.parametrize("prompt", ["text", b"ids"])
async def test_a_full_queue_refuses_with_a_hint_and_takes_more_once_there_is_room(prompt):
    async with serving(models=LISTED, max_waiting_requests=1) as rig:
        many = rig.many()
        first = await many.open(ask(prompt))
        with pytest.raises(grpc.aio.AioRpcError) as error:
            await rig.stub.Generate(ask(prompt)).read()
        await many.send(cancels=[first])
        await many.open(ask(prompt))
    assert error.value.code() is StatusCode.RESOURCE_EXHAUSTED
    assert "--max-waiting-requests" in error.value.details()
    assert error.value.trailing_metadata()["retry-after-ms"] == "1000"


@pytest.mark.parametrize("where", ["pending", "core"])
@pytest.mark.parametrize(
    "extra",
    [
        {"encoder_spans": [{"start": 0, "length": 1, "data": bytes(240)}]},
        {"stop": ["é" * 120]},
        {"resume": {"token_ids": b"a" * 60}},
    ],
)
async def test_the_token_limit_counts_what_a_request_brings_beside_its_prompt(where, extra):
    async with serving(max_waiting_tokens=100) as rig:
        if where == "core":
            await rig.worker(max_sequences=1, encoder_tokens=8, steps=1)
            await rig.many().open(ask(b"running"), tokens=1)
        many = rig.many()
        first = await many.open(ask(b"ab", **extra))
        refused = await many.run(ask(b"ab", **extra))
        await many.send(cancels=[first])
        await many.open(ask(b"ab", **extra))
    assert refused.code is StatusCode.RESOURCE_EXHAUSTED
    assert "--max-waiting-tokens" in refused.ended.message


@pytest.mark.parametrize("prompt", ["text", b"ids"])
async def test_set_priority_reorders_waiting_requests(prompt):
    async with serving(models=LISTED) as rig:
        many = rig.many()
        handles = [await many.open(ask(prompt, request_id=name, max_tokens=1)) for name in "ab"]
        await rig.stub.SetPriority(pb.SetPriorityRequest(request_id="b", priority=-1))
        worker = await rig.worker(max_sequences=1)
        await many.result(handles[0])
    assert [place.request_id for place in worker.places] == ["b", "a"]


async def test_models_are_found_by_name_or_alias_and_others_are_not():
    async with serving(models=LISTED) as rig:
        first, second = await rig.worker("a", model="parrot"), await rig.worker("b", model="other")
        many = rig.many()
        for model in ("echo", "parrot", "other"):
            assert (await many.run(ask("x", model=model, max_tokens=1))).code is StatusCode.OK
        unknown, unnamed = await many.run(ask("x", model="typo")), await many.run(ask("x"))
        aliases = {name: state.aliases for name, state in (await rig.models()).items()}
    assert aliases == {"echo": ["parrot"], "other": []}
    assert (len(first.places), len(second.places)) == (2, 1)
    assert len({place.attempt for place in first.places + second.places}) == 3
    assert (unknown.code, unnamed.code) == (StatusCode.NOT_FOUND, StatusCode.INVALID_ARGUMENT)
    assert "'echo', 'other'" in unknown.ended.message
    assert "'echo', 'other'" in unnamed.ended.message


async def test_a_request_with_no_model_goes_to_the_only_one_that_has_workers():
    async with serving() as rig:
        await rig.worker("a")
        (await rig.worker("b", model="typo")).call.cancel()
        await rig.state(lambda state: not state.workers, model="typo")
        assert (await rig.many().run(ask("x", max_tokens=1))).text == "x"


async def test_a_model_is_forgotten_unless_it_is_listed_or_has_workers_or_requests(monkeypatch):
    monkeypatch.setattr("scheduler_svc.server.workers.pool._CHECKS_PER_TIMEOUT", 6000)
    async with serving(models=LISTED) as rig:
        await rig.worker("a", model="staffed")
        for name in ("wanted", "typo"):
            (await rig.worker(name, model=name)).call.cancel()
            await rig.state(lambda state: not state.workers, model=name)
        many = rig.many()
        await many.open(ask("x", model="wanted"))
        assert "typo" in await rig.models()
        monkeypatch.setattr(limits, "FORGET_MODEL_S", 0)

        async def forgotten():
            return "typo" not in await rig.models()

        await until(forgotten)
        assert list(await rig.models()) == ["echo", "staffed", "wanted"]
        assert (await many.run(ask("x", model="typo"))).code is StatusCode.NOT_FOUND


async def test_an_early_request_for_a_model_that_never_comes_is_not_found():
    async with serving(rejoin_wait_s=0.05) as rig:
        many = rig.many()
        typo, unnamed = (
            await many.open(ask("x", model="typo")),
            await many.open(ask("x", max_tokens=1)),
        )
        await rig.worker()
        assert (await many.result(typo)).code is StatusCode.NOT_FOUND
        assert (await many.result(unnamed)).text == "x"


@pytest.fixture
def gate(monkeypatch):
    """Tokenizing a prompt that begins with "slow" lasts until the gate is set."""
    gate, encode = threading.Event(), Codec.encode

    def slow_encode(self, text, *args):
        if text.startswith("slow"):
            gate.wait()
        return encode(self, text, *args)

    monkeypatch.setattr(Codec, "encode", slow_encode)
    yield gate
    gate.set()


async def test_slow_tokenizing_delays_neither_short_prompts_nor_other_models(gate):
    async with serving() as rig:
        await rig.worker("a", batch_tokens=2**18)
        await rig.worker("b", model="flooded")
        many = rig.many()
        (huge,) = await many.start(ask("slow" * 50_000, model="echo", max_tokens=1))
        flood = await many.start(*[ask("slow", model="flooded", max_tokens=1)] * 100)
        assert (await many.run(ask("hi", model="echo", max_tokens=2))).text == "hi"
        await many.send(cancels=flood[:1])
        await rig.state(lambda state: state.waiting == 99, model="flooded")
        gate.set()
        assert {(await many.result(handle)).text for handle in (huge, *flood[1:])} == {"s"}
        assert many.answers[flood[0]].code is StatusCode.CANCELLED


async def test_tokenizing_takes_tenants_in_turn_and_follows_a_change_of_priority(gate):
    async with serving() as rig:
        await rig.worker(steps=0)
        many = rig.many()
        await many.start(ask("slow", tenant="gate"))
        await rig.state(lambda state: state.waiting == 1)
        flood = [ask("x" * 400, tenant="flood", request_id=f"flood-{n}") for n in range(4)]
        small = [ask("x" * 40, tenant="other", request_id=f"other-{n}") for n in range(3)]
        await many.start(*flood, *small)
        await rig.state(lambda state: state.waiting == 8)
        change = pb.SetPriorityRequest(request_id="flood-3", tenant="flood", priority=-1)
        await rig.stub.SetPriority(change)
        gate.set()
        await until(lambda: len(many.answers) == 8)
    order = [answer.accepted.request_id for answer in many.answers.values()][1:]
    assert order == ["flood-3", "flood-0", "other-0", "other-1", "other-2", "flood-1", "flood-2"]


async def test_tokenizing_gives_each_tenant_its_weight(gate):
    async with serving(tenants={"heavy": TenantSettings(weight=3)}) as rig:
        await rig.worker(steps=0)
        many = rig.many()
        await many.start(ask("slow", tenant="gate"))
        await rig.state(lambda state: state.waiting == 1)
        names = [(tenant, f"{tenant}-{n}") for tenant in ("light", "heavy") for n in range(8)]
        await many.start(*(ask("x" * 44, tenant=t, request_id=name) for t, name in names))
        await rig.state(lambda state: state.waiting == 17)
        gate.set()
        await until(lambda: len(many.answers) == 17)
    order = [answer.accepted.request_id[:5] for answer in many.answers.values()]
    assert order[1:9].count("heavy") == 6


async def test_a_big_message_is_taken_in_slices_while_other_calls_are_answered():
    async with serving(models=LISTED) as rig:
        await rig.state()
        await Many(SchedulerServiceStub(rig.channel())).start(*[ask(b"flood")] * 5_000)
        assert (await rig.state(lambda state: state.waiting)).waiting < 5_000


@pytest.mark.parametrize(
    ("state", "prefill", "decode", "mode"),
    [
        ("queued", None, {}, None),
        ("prefilling", {"steps": 0}, {}, None),
        ("transferring", {}, {"ignore": ["pull"]}, None),
        ("decoding", {}, {"steps": 0}, None),
        ("paused", {}, {"steps": 0, "max_sequences": 1}, "pause"),
        ("swapped", {}, {"steps": 0, "max_sequences": 1, "host_blocks": 99}, "swap"),
    ],
)
async def test_a_client_that_goes_away_frees_all_that_it_held(state, prefill, decode, mode):
    async with serving(lending=False, preemption_mode=mode or "auto") as rig:
        workers = [await rig.worker("d", "decode", **decode)]
        if prefill is not None:
            workers.append(await rig.worker("p", "prefill", **prefill))
        channel = rig.channel()
        call = SchedulerServiceStub(channel).Generate(ask("gone", request_id="gone", priority=9))
        urgent = rig.many()
        if mode:
            await rig.reach("gone", "decoding")
            await urgent.open(ask("urgent"))
        await rig.reach("gone", state)
        await channel.close()
        await rig.state(lambda model: "gone" not in [r.request_id for r in model.requests])
        urgent.call.cancel()
        await rig.idle()
        await until(lambda: not any(worker.sequences for worker in workers))
    assert call.cancelled()
