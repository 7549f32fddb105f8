"""How the server reads runs. The test reports them in the name of a worker that stands still."""

import pytest
from grpc import StatusCode

from baton.v1 import insight_pb2, worker_pb2
from baton.v1.insight_pb2_grpc import InsightServiceStub
from scheduler_svc.server.observability.activity import Activity
from tests.support.fakes.echo_worker import EOS, hello, run_of
from tests.support.rigs.server_rig import ask, serving, until


def report(worker, *runs, **fields):
    worker.send(report=worker_pb2.Report(runs=map(run_of, runs), **fields))


async def test_a_client_gets_one_event_for_each_report():
    async with serving() as rig:
        worker = await rig.worker(steps=1)
        call = rig.stub.Generate(ask("a"))
        while not (await call.read()).token_ids:
            pass
        attempt = worker.places[0].attempt
        report(worker, {attempt: b"bcd"}, {attempt: b"ef"}, attempts=[attempt], token_ids=[103])
        event = await call.read()
    assert (bytes(list(event.token_ids)), event.text) == (b"bcdefg", "bcdefg")
    assert worker.welcome.report_steps == 8


@pytest.mark.parametrize(
    ("sampling", "written", "text", "tokens"),
    [
        ({"stop": ["END"]}, "aé EN END no".encode(), "aé EN ", 10),
        ({}, [*"a€é!".encode(), EOS], "a€é!", 8),
        ({"max_tokens": 5}, "a€é".encode()[:5], "a€\ufffd", 5),
    ],
    ids=["stop string", "split characters", "cut character"],
)
async def test_text_and_usage_do_not_depend_on_where_a_report_ends(sampling, written, text, tokens):
    async with serving() as rig:
        worker, many = await rig.worker(steps=0), rig.many()
        for cut in range(2, len(written)):
            worker.allow(1)
            handle = await many.open(ask("a", **sampling), tokens=1)
            attempt, answer = worker.places[-1].attempt, many.answers[handle]
            report(worker, {attempt: written[1:cut]})
            await until(lambda a=answer, cut=cut: a.ended or len(a.token_ids) == cut)
            if not answer.ended:
                report(worker, {attempt: written[cut:]})
            await many.result(handle)
            assert (answer.text, answer.token_ids) == (text, list(written[:tokens]))
            assert answer.ended.usage.output_tokens == tokens
            await rig.idle()


def changed(run, **fields):
    run.MergeFrom(worker_pb2.DecodeRun(**fields))
    return [run]


@pytest.mark.parametrize(
    ("runs", "complaint"),
    [
        (lambda a: changed(run_of({a: [1]}), attempts=b"odd"), "runs.attempts has 3 bytes"),
        (lambda a: changed(run_of({a: [1]}), token_ids=b"odd"), "runs.token_ids has 3 bytes"),
        (lambda a: changed(run_of({a: [1]}), steps=2**32 - 1), "4294967295 steps and 1 token_ids"),
        (lambda a: [run_of({a: []})], "1 attempts, 0 steps"),
        (lambda a: [worker_pb2.DecodeRun(steps=1)], "0 attempts, 1 steps"),
        (lambda a: [run_of({a: [1, 257]})], "runs.token_ids has 257"),
        (lambda a: [run_of({a: [-1, 1]})], "runs.token_ids has -1"),
        (lambda a: [run_of({a: [98], a + 9: [1]})], "never placed"),
        (
            lambda a: changed(run_of({a: [1], 0: [1]}), attempts=a.to_bytes(8, "little") * 2),
            "two tokens for one attempt",
        ),
        (lambda a: [run_of({a: b"bcabca"})], "past its grant"),
        (lambda a: [run_of({a: b"bca"}), run_of({a: b"bca"})], "past its grant"),
    ],
)
async def test_a_bad_run_is_refused_by_name_and_the_answer_goes_on_elsewhere(runs, complaint):
    async with serving() as rig:
        bad, many = await rig.worker("bad", steps=1), rig.many()
        handle = await many.open(ask("abc", max_tokens=6), tokens=1)
        await rig.worker("good")
        bad.send(report={"runs": runs(bad.places[0].attempt)})
        code, details = await bad.status()
        assert (await many.result(handle)).text == "abcabc"
    assert code is StatusCode.INVALID_ARGUMENT
    assert complaint in details


async def test_a_run_cannot_come_before_the_last_chunk():
    async with serving() as rig:
        worker = await rig.worker(steps=0)
        await rig.many().open(ask("abc"))
        report(worker, {(await until(lambda: worker.places))[0].attempt: b"a"})
        assert "before its last chunk" in (await worker.status())[1]


async def test_a_self_paced_worker_has_no_runs():
    async with serving() as rig:
        greeting = hello()
        greeting.abilities.CopyFrom(worker_pb2.Abilities(self_paced=True))
        worker = rig.attach(greeting, steps=0)
        await until(lambda: worker.welcome)
        report(worker, {1: b"a"})
        assert "is self-paced" in (await worker.status())[1]


async def test_a_run_that_crosses_a_release_counts_for_the_others():
    async with serving() as rig:
        worker, many = await rig.worker(steps=0, ignore=["release"]), rig.many()
        gone, kept = await many.start(ask(b"a"), ask(b"b", max_tokens=5))
        await until(lambda: len(worker.places) == 2)
        worker.allow(1)
        await until(lambda: many.answers[kept].token_ids)
        first, second = (place.attempt for place in worker.places)
        report(worker, {first: b"12", second: b"34"})
        await until(lambda: many.answers[kept].text == "b34")
        await many.send(cancels=[gone])
        await many.result(gone)
        report(worker, {first: b"56", second: b"78"}, {first: b"9"})
        assert (await many.result(kept)).text == "b3478"
        assert (many.answers[gone].text, worker.call.done()) == ("a12", False)


async def test_each_token_of_a_run_gets_its_logprobs():
    async with serving() as rig:
        greeting = hello()
        greeting.abilities.logprobs = True
        worker = rig.attach(greeting, steps=0)
        await until(lambda: worker.welcome)
        call = rig.stub.Generate(ask(b"a", logprobs=0, max_tokens=4))
        attempt = (await until(lambda: worker.places))[0].attempt
        entries = [{"chosen": {"token_id": token_id}} for token_id in b"wxyz"]
        first = {
            "batch": {"computed": [1], "fresh": [1]},
            "attempts": [attempt],
            "token_ids": [119],
        }
        report(worker, **first, logprobs=entries[:1])
        report(worker, {attempt: b"xy"}, {attempt: b"z"}, logprobs=entries[1:])
        pieces = [entry.chosen.piece async for event in call for entry in event.logprobs]
    assert pieces == [b"w", b"x", b"y", b"z"]


async def test_only_a_worker_that_reads_packed_tokens_gets_them():
    async with serving() as rig:
        greeting = hello()
        greeting.abilities.packed_tokens = True
        worker = rig.attach(greeting, steps=0)
        await rig.many().open(ask([1, 256]))
        (place,) = await until(lambda: worker.places)
    assert (place.token_ids, place.packed_token_ids) == ([], b"\1\0\0\0\0\1\0\0")


async def test_the_tpot_is_over_all_tokens_written_also_those_past_a_stop_string(monkeypatch):
    snapshots = []
    monkeypatch.setattr(Activity, "ended", lambda _, snapshot: snapshots.append(snapshot))
    async with serving() as rig:
        worker, many = await rig.worker(steps=1), rig.many()
        handle = await many.open(ask("a", stop=["!"]), tokens=1)
        report(worker, {worker.places[0].attempt: b"!2345678"})
        await many.result(handle)
        (snapshot,) = await until(lambda: snapshots)
    assert snapshot.output_tokens == 2
    assert snapshot.tpot_ms == pytest.approx((snapshot.duration_ms - snapshot.ttft_ms) / 8)


async def test_a_run_of_a_prompt_that_was_reported_released_is_refused():
    async with serving() as rig:
        worker, many = await rig.worker(steps=0, ignore=["release"]), rig.many()
        handle = await many.open(ask("abc"))
        attempt = (await until(lambda: worker.places))[0].attempt
        await many.send(cancels=[handle])
        await many.result(handle)
        released = {"attempt": attempt, "kind": worker_pb2.UPDATE_KIND_RELEASED}
        report(worker, {attempt: b"a"}, updates=[released])
        report(worker, {attempt: b"a"})
        assert "has already ended" in (await worker.status())[1]


async def test_the_mean_step_counts_a_report_once_for_each_of_its_steps():
    async with serving() as rig:
        worker, many = await rig.worker(steps=1), rig.many()
        handle = await many.open(ask("a"), tokens=1)  # in a step of 1 ms
        report(worker, {worker.places[0].attempt: b"bcd"}, step={"duration_ms": 5, "decodes": 1})
        await until(lambda: many.answers[handle].text == "abcd")
        activity = await InsightServiceStub(rig.channel()).GetActivity(
            insight_pb2.GetActivityRequest()
        )
    (mean,) = activity.models[0].workers
    assert (mean.step_ms, mean.decodes) == (4, 0.75)
