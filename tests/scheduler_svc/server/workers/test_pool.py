"""Workers join, misbehave, go silent, are replaced and are drained."""

import logging
import random
import time
from math import inf, nan

import grpc
import pytest
from grpc import StatusCode
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from baton.v1 import scheduler_pb2 as pb
from baton.v1 import worker_pb2
from baton.v1.worker_pb2_grpc import WorkerServiceStub
from tests.support.fakes.echo_worker import hello
from tests.support.rigs.server_rig import ask, serving, until


def changed(path, value, **identity):
    greeting = target = hello(**identity)
    *parents, name = path.split(".")
    for parent in parents:
        target = getattr(target, parent)
    setattr(target, name, value)
    return greeting


async def test_a_bad_hello_is_refused_by_name_and_teaches_no_model():
    async with serving() as rig:
        for path, value in [
            ("name", ""),
            ("name", "a\nb"),
            ("role", 0),
            ("role", 9),
            ("kv_address", "unix:/tmp/x"),
            ("kv_address", "host:99999"),
            ("model.name", "x" * 300),
            ("model.weights", ""),
            ("model.context_tokens", 0),
            ("model.vocab_size", 0),
            ("model.block_tokens", 0),
            ("model.tokenizer_digest", "nonsense"),
            ("model.tokenizer_digest", "0" * 64),
            ("model.sampling_defaults.temperature", nan),
            ("model.sampling_defaults.top_k", -1),
            ("model.sampling_defaults.top_p", 0),
            ("model.sampling_defaults.repetition_penalty", 11),
            ("budgets.kv_blocks", 0),
            ("budgets.max_sequences", 0),
            ("budgets.batch_tokens", 0),
            ("budgets.batches_in_flight", 65),
            ("step_costs.decode_ms", nan),
            ("step_costs.pair_ms", -1),
        ]:
            code, details = await rig.attach(changed(path, value)).status()
            assert (code, details.split()[0]) == (StatusCode.INVALID_ARGUMENT, path)
        code, details = await rig.attach(changed("protocol_version", 2)).status()
        assert (code, "speaks 1" in details) == (StatusCode.FAILED_PRECONDITION, True)
        broken = worker_pb2.Tokenizer(tokenizer_json="{")
        code, details = await rig.attach(hello(tokenizer=broken), tokenizer=broken).status()
        assert (code, details.split()[0]) == (StatusCode.INVALID_ARGUMENT, "tokenizer_json")
        assert await rig.models() == {}


async def test_a_stream_must_begin_with_hello_and_soon(monkeypatch):
    async with serving() as rig:
        stub = WorkerServiceStub(rig.channel())
        rude = stub.Attach()
        await rude.write(worker_pb2.AttachRequest(report={}))
        assert await rude.details() == "expected hello, not report"
        monkeypatch.setattr("scheduler_svc.server.rpc.worker_service.HANDSHAKE_TIMEOUT_S", 0.01)
        assert await stub.Attach().code() is StatusCode.DEADLINE_EXCEEDED


async def test_the_tokenizer_is_asked_for_once_and_epochs_differ():
    async with serving() as rig:
        first, second = await rig.worker("a"), await rig.worker("b")
    assert (first.received, second.received) == (["tokenizer_wanted", "welcome"], ["welcome"])
    assert first.welcome.epoch != second.welcome.epoch


async def test_workers_of_one_model_must_agree_on_tokens_but_not_on_the_template():
    async with serving() as rig:
        await rig.worker("old")
        for path, value in [("model.vocab_size", 300), ("model.block_tokens", 8)]:
            code, _ = await rig.attach(changed(path, value)).status()
            assert code is StatusCode.FAILED_PRECONDITION
        await rig.worker("new", tokenizer=worker_pb2.Tokenizer(chat_template="new"))
        answer = await rig.many().run(ask(messages=[{"role": "user"}], max_tokens=3))
    assert answer.text == "new"


def words(*vocabulary, added=(), prepend_scheme="always"):
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(vocabulary)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=prepend_scheme)
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.add_special_tokens(list(added))
    return worker_pb2.Tokenizer(tokenizer_json=tokenizer.to_str())


async def test_tokenizers_of_one_model_may_differ_while_each_id_is_the_same_token():
    async with serving() as rig:
        await rig.worker("old", tokenizer=words("▁a", "▁b", added=["<s>"]))
        newer = words("▁a", "▁b", added=["<s>", "<img>"], prepend_scheme="first")
        await rig.worker("new", tokenizer=newer)
        for other in (words("▁b", "▁a"), words("▁a", "▁b", added=["<img>"])):
            code, _ = await rig.attach(hello(tokenizer=other), tokenizer=other).status()
            assert code is StatusCode.FAILED_PRECONDITION
        answer = await rig.many().run(ask("<img>", max_tokens=1))
    assert answer.token_ids == [3]


async def test_an_answer_keeps_the_space_after_its_prompt_also_across_a_resume():
    async with serving() as rig:
        await rig.worker(tokenizer=words("▁once", "▁upon"))
        many = rig.many()
        whole = await many.run(ask("once upon", max_tokens=2))
        resume = {"token_ids": [0], "text_bytes": len(" once"), "weights": "v1"}
        rest = await many.run(ask("once upon", max_tokens=2, seed=1, request_id="r", resume=resume))
        stopped = await many.run(ask("once upon", max_tokens=2, stop=[" once"]))
    assert (whole.text, rest.text, stopped.text) == (" once upon", " upon", "")


async def test_requests_are_sent_back_when_their_model_returns_with_other_tokens():
    async with serving() as rig:
        (await rig.worker()).call.cancel()
        await rig.state(lambda state: not state.workers)
        many = rig.many()
        handle = await many.open(ask("text"))
        worker = await rig.worker(tokenizer=None)
        assert (await many.result(handle)).code is StatusCode.UNAVAILABLE
    assert worker.places == []


@pytest.mark.parametrize(
    ("message", "complaint"),
    [
        (lambda a: {"report": {"attempts": [a], "token_ids": [257]}}, "from 0 to 256, not 257"),
        (lambda a: {"report": {"attempts": [a], "token_ids": [-1]}}, "from 0 to 256, not -1"),
        (lambda a: {"report": {"attempts": [a]}}, "1 attempts and 0 token_ids"),
        (lambda a: {"report": {"attempts": [a + 9], "token_ids": [1]}}, "never placed"),
        (lambda a: {"report": {"step": {"duration_ms": nan}}}, "step.duration_ms"),
        (lambda a: {"report": {"step": {"chunk_pairs": inf}}}, "step.chunk_pairs"),
        (lambda a: {"report": {"updates": [{"attempt": a, "kind": 99}]}}, "kind 99 is unknown"),
        (lambda a: {"report": {"batch": {"computed": [1]}}}, "1 computed and 0 fresh"),
        (lambda a: {"hello": hello()}, "not hello"),
        (lambda a: {}, "expected report or leaving"),
    ],
)
async def test_a_worker_that_breaks_the_protocol_is_cut_off_and_its_work_goes_on(
    message, complaint
):
    async with serving() as rig:
        bad = await rig.worker("bad", steps=2)
        many = rig.many()
        handle = await many.open(ask("abc", max_tokens=6), tokens=2)
        await rig.worker("good")
        bad.send(**message(bad.places[0].attempt))
        code, details = await bad.status()
        assert (await many.result(handle)).text == "abcabc"
    assert code is StatusCode.INVALID_ARGUMENT
    assert complaint in details


def random_report(rng, attempts):
    def few(make):
        return [make() for _ in range(rng.choice([0, 0, 1, 1, 2]))]

    def number():
        return rng.choice([0, 1, 2, 3, 4, 256, 2**31 - 1])

    def real():
        return rng.choice([0, 1e-320, 1, 1, 1e9, 1e9, 1e308, nan])

    def update():
        values = {"duration_ms": real(), "copied_tokens": number()}
        return {"attempt": rng.choice(attempts), "kind": rng.randrange(10), **values}

    stepped, computed = few(lambda: rng.choice(attempts)), few(number)
    counts = {name: number() for name in ("decodes", "context_tokens", "chunk_tokens")}
    parts = [
        {"attempts": stepped, "token_ids": [number() for _ in stepped]},
        {"step": {"duration_ms": real(), "chunk_pairs": real(), **counts}},
        {"batch": {"computed": computed, "fresh": [number() for _ in computed]}},
        {"updates": few(update)},
    ]
    return {k: v for part in rng.sample(parts, rng.randint(1, 2)) for k, v in part.items()}


async def test_random_reports_never_break_the_server(caplog):
    rng = random.Random(0)
    async with serving() as rig:
        many = rig.many()
        for _ in range(60):
            worker = await rig.worker(steps=rng.randrange(3))
            handles = await many.start(*[ask(b"abc", max_tokens=9)] * 2)
            await until(lambda worker=worker: len(worker.places) == 2)
            for _ in range(3):
                worker.send(report=random_report(rng, [place.attempt for place in worker.places]))
            worker.send()
            assert (await worker.status())[0] is StatusCode.INVALID_ARGUMENT
            await many.send(cancels=handles)
            await rig.idle()
        await rig.worker()
        assert (await many.run(ask("ab", max_tokens=3))).text == "aba"
    assert [record for record in caplog.records if record.levelno >= logging.ERROR] == []


async def test_a_restart_under_the_same_name_starts_empty_and_outlives_the_old_stream():
    async with serving() as rig:
        old = await rig.worker("w", steps=2)
        many = rig.many()
        handle = await many.open(ask("abc", max_tokens=6), tokens=2)
        new = await rig.worker("w")
        assert (await old.status())[0] is StatusCode.ALREADY_EXISTS
        assert (await many.result(handle)).text == "abcabc"
        assert [worker.name for worker in (await rig.state()).workers] == ["w"]
    assert bytes(list(new.places[0].token_ids)) == b"abcab"


async def test_a_silent_worker_is_dropped_but_none_is_blamed_for_a_frozen_scheduler():
    async with serving(worker_timeout_s=0.4) as rig:
        await rig.worker("alive")
        time.sleep(0.6)  # noqa: ASYNC251  (this is the freeze)
        silent = await rig.worker("silent", heartbeats=False)
        code, details = await silent.status()
        assert [worker.name for worker in (await rig.state()).workers] == ["alive"]
    assert (code, "--worker-timeout-s of 0.4" in details) == (StatusCode.UNAVAILABLE, True)


async def test_a_worker_that_reads_no_orders_is_dropped(monkeypatch):
    monkeypatch.setattr("scheduler_svc.server.workers.connection.MAX_UNSENT_ORDER_BYTES", 10_000)
    small_window = (("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 64))
    async with serving() as rig:
        deaf = WorkerServiceStub(rig.channel(*small_window)).Attach()
        greeting = hello(tokenizer=None, batch_tokens=2**20, batches_in_flight=64)
        await deaf.write(worker_pb2.AttachRequest(hello=greeting))
        await rig.state(lambda state: state.workers)
        many = rig.many()

        async def dropped():
            await many.open(ask([200] * 8_000, max_tokens=1))
            return not (await rig.state()).workers

        await until(dropped)
        with pytest.raises(grpc.aio.AioRpcError) as error:
            [_ async for _ in deaf]
    assert error.value.code() is StatusCode.RESOURCE_EXHAUSTED


@pytest.mark.parametrize("asked_by", ["operator", "worker"])
async def test_a_drain_moves_answers_and_outlasts_a_reconnect_but_not_a_restart(asked_by):
    async with serving() as rig:
        leaving = await rig.worker("a", instance="one", steps=2)
        many = rig.many()
        handle = await many.open(ask("abc", max_tokens=6), tokens=2)
        await rig.worker("b")
        if asked_by == "operator":
            await rig.stub.DrainWorker(pb.DrainWorkerRequest(worker="a"))
            assert not leaving.sequences
        else:
            leaving.send(leaving={})
        await until(lambda: "drained" in leaving.received)
        assert (await many.result(handle)).text == "abcabc"
        for instance, health in [("one", "draining"), ("two", "healthy")]:
            await rig.worker("a", instance=instance)
            assert (await rig.state()).workers[0].health == health


async def test_a_drain_fails_if_the_worker_is_lost_before_it_is_empty():
    async with serving() as rig:
        leaving = await rig.worker("a", steps=2)
        await rig.many().open(ask("abc", max_tokens=6), tokens=2)
        drain = rig.stub.DrainWorker(pb.DrainWorkerRequest(worker="a"))
        await rig.state(lambda state: state.workers[0].health == "draining")
        leaving.call.cancel()
        assert await drain.code() is StatusCode.ABORTED
        assert "'a' was lost before it was drained (its stream ended)" in await drain.details()


async def test_operators_see_workers_requests_and_steps():
    async with serving() as rig:
        await rig.worker(steps=3, kv_blocks=50, max_sequences=1)
        many = rig.many()
        await many.open(ask("abc", request_id="r", tenant="t", priority=2, max_tokens=9), tokens=3)
        await many.open(ask("abc", tenant="t", priority=2))
        state = await rig.state()
        steps = (await rig.stub.ListSteps(pb.ListStepsRequest(worker="w"))).steps
        for call in (
            rig.stub.ListSteps(pb.ListStepsRequest(worker="nobody")),
            rig.stub.DrainWorker(pb.DrainWorkerRequest(worker="nobody")),
        ):
            assert await call.code() is StatusCode.NOT_FOUND
    assert (state.ready, state.running, state.waiting, state.policy) == (True, 1, 1, "deadline")
    assert (state.context_tokens, state.vocab_size) == (2**21, 257)
    (worker,) = state.workers
    assert (worker.kv_blocks, worker.kv_blocks_used, worker.sequences) == (50, 1, 1)
    assert state.requests[0] == pb.RequestState(
        request_id="r",
        tenant="t",
        priority=2,
        state="decoding",
        worker="w",
        prompt_tokens=3,
        output_tokens=3,
    )
    assert state.requests[1].reason == "w has no free sequence slot"
    assert [step.decodes for step in steps] == [0, 1, 1]


async def test_a_policy_that_needs_a_cache_is_replaced_with_one_log_line(caplog):
    async with serving(policy="lpm", prefix_cache=False) as rig:
        await rig.worker()
        await rig.many().run(ask("ab", max_tokens=5))
        policy = (await rig.state()).policy
    (line,) = (message for message in caplog.messages if "policy" in message)
    assert f"uses the policy {policy}, because lpm needs" in line
