"""What each key may do, over real gRPC."""

import logging
import pickle

import grpc
import pytest

from baton.client import AsyncClient, BatonError
from baton.net.keys import bearer
from baton.v1 import insight_pb2
from baton.v1 import scheduler_pb2 as pb
from baton.v1.insight_pb2_grpc import InsightServiceStub
from tests.support.collector import Collector
from tests.support.fakes.echo_worker import hello
from tests.support.rigs.secured import ACME, GLOBEX, KEYS, OPERATOR, WORKER, configured, outcome
from tests.support.rigs.server_rig import ask, until

NO_KEY, BAD_KEY = "UNAUTHENTICATED: a key is needed", "UNAUTHENTICATED: the key is unknown"
DENIED = "PERMISSION_DENIED"
USAGE = "sk-usage-5e1f7c"


@pytest.fixture
async def rig(tmp_path):
    async with configured(tmp_path, **KEYS, usage_key=USAGE) as rig:
        yield rig


async def live(client, request_id="r", **options):
    stream = client.generate(list(b"abc"), request_id=request_id, max_tokens=6, **options)
    await stream.accepted()
    return stream


@pytest.mark.parametrize(
    ("key", "as_client", "as_operator", "as_worker"),
    [
        (None, NO_KEY, NO_KEY, NO_KEY),
        (ACME[:-1], BAD_KEY, BAD_KEY, BAD_KEY),
        (KEYS["api_keys"][1]["key_sha256"], BAD_KEY, BAD_KEY, BAD_KEY),
        (ACME, None, DENIED, DENIED),
        (GLOBEX, None, DENIED, DENIED),
        (OPERATOR, None, None, DENIED),
        (WORKER, DENIED, DENIED, None),
        (USAGE, DENIED, DENIED, DENIED),
    ],
)
async def test_a_key_opens_only_the_calls_of_its_role(rig, key, as_client, as_operator, as_worker):
    await rig.worker()
    client = rig.client(key)
    calls = [
        (client.generate("hi", max_tokens=2).result(), as_client or "OK"),
        (client.cancel("none"), as_client or "NOT_FOUND"),
        (client.set_priority("none", 10), as_client or "NOT_FOUND"),
        (client.end_session("none"), as_client or "OK"),
        (client.issue_batch_token("b", 10), as_client or "OK"),
        (client.list_models(), as_client or "OK"),
        (client.wait_ready("echo"), as_client or "OK"),
        (client.cluster(), as_operator or "OK"),
        (client.steps("w"), as_operator or "OK"),
        (client.drain("none"), as_operator or "NOT_FOUND"),
    ]
    for call, expected in calls:
        assert (await outcome(call)).startswith(expected)
    single = rig.stub.Generate(ask("hi", max_tokens=2), metadata=bearer(key))
    if not as_client:
        assert "".join([response.text async for response in single]) == "hi"
    assert (as_client or "OK").startswith((await single.code()).name)

    rig.worker_key = key
    worker = rig.attach(hello("second"))
    await until(lambda: worker.welcome or worker.call.done())
    assert bool(worker.welcome) == (as_worker is None)
    if as_worker:
        code, details = await worker.status()
        assert f"{code.name}: {details}".startswith(as_worker)


async def test_keys_for_tenants_alone_leave_nothing_open_to_workers_or_operators(tmp_path, caplog):
    async with configured(tmp_path, api_keys=KEYS["api_keys"]) as rig:
        rig.worker_key = None
        assert (await rig.attach(hello()).status())[0] is grpc.StatusCode.UNAUTHENTICATED
        assert (await outcome(rig.client().cluster())).startswith(NO_KEY)
        assert await rig.http_status("/healthz") == 200
    assert "no worker can join" in caplog.text


async def test_a_tenant_can_wait_for_a_model(rig):
    client = rig.client(ACME)
    assert "have not joined" in await outcome(client.wait_ready(timeout_s=0))
    await rig.worker()
    await client.wait_ready()
    assert "'other' have not joined" in await outcome(client.wait_ready("other", timeout_s=0))


async def test_a_refused_call_keeps_its_status_while_the_client_is_writing(rig):
    for _ in range(15):
        client = rig.client("wrong", connect_timeout_s=0)
        streams = [client.generate("x" * 600_000) for _ in range(4)]
        assert (await outcome(streams[0].result())).startswith(BAD_KEY)


async def test_a_request_s_own_key_takes_the_place_of_the_call_s(rig):
    await rig.worker(steps=0)
    keyless, acme = rig.client(), rig.client(ACME)
    streams = [
        await live(keyless, "a", api_key=ACME),
        await live(acme, "b", api_key=GLOBEX, tenant="acme"),
        await live(rig.client(OPERATOR), "c", tenant="initech", priority=-99),
    ]
    assert (await outcome(live(keyless))).startswith(NO_KEY)
    assert (await outcome(live(acme, api_key="wrong"))).startswith(BAD_KEY)
    assert (await outcome(live(acme, api_key=WORKER))).startswith(DENIED)
    found = {name: request.priority for name, request in (await rig.requests()).items()}
    assert found == {("acme", "a"): 0, ("globex", "b"): 10, ("initech", "c"): -99}
    del streams


@pytest.mark.parametrize(
    ("flipped", "key", "default", "limit", "beyond"),
    [
        (False, ACME, 0, -5, -6),
        (False, GLOBEX, 10, 10, 0),
        (True, ACME, -5, -5, 0),
        (True, GLOBEX, 0, 10, 11),
    ],
)
async def test_a_key_bounds_priority_in_either_direction(
    tmp_path, flipped, key, default, limit, beyond
):
    async with configured(tmp_path, **KEYS, higher_priority_first=flipped) as rig:
        await rig.worker(steps=0)
        client = rig.client(key)

        async def priorities():
            return {name: r.priority for (_, name), r in (await rig.requests()).items()}

        streams = [await live(client, "unset"), await live(client, "set", priority=limit)]
        words = f"{DENIED}: priority {beyond} is more urgent than this key allows, which is {limit}"
        assert await outcome(live(client, priority=beyond)) == words
        assert await outcome(client.set_priority("unset", beyond)) == words
        assert await priorities() == {"unset": default, "set": limit}
        lax = -50 if flipped else 50
        await client.set_priority("set", lax)
        assert await priorities() == {"unset": default, "set": lax}
        del streams


async def test_a_request_that_is_too_urgent_for_its_key_is_counted_against_its_tenant(rig):
    await rig.worker(steps=0)
    assert DENIED in await outcome(live(rig.client(ACME), "pushy", priority=-100))
    query = insight_pb2.ExplainRequest(request_id="pushy")
    found = await InsightServiceStub(rig.channel()).Explain(query, metadata=bearer(OPERATOR))
    assert [story.summary.tenant for story in found.stories] == ["acme"]


async def test_another_tenant_s_request_is_as_good_as_absent(rig):
    worker = await rig.worker(steps=0)
    globex = rig.client(GLOBEX)

    async def attempts():
        return [
            await outcome(globex.cancel("r", tenant="acme")),
            await outcome(globex.set_priority("r", 99, tenant="acme")),
        ]

    absent = await attempts()
    stream = await live(rig.client(ACME))
    assert await attempts() == absent == ["NOT_FOUND: the tenant has no live request 'r'"] * 2
    many = rig.many(metadata=bearer(GLOBEX))
    twin = await many.open(ask(b"xy", request_id="r", tenant="acme", max_tokens=2))
    await many.open(ask(b"xy", request_id="r", tenant="acme", max_tokens=2, resume=pb.Resume()))
    assert (await many.result(twin)).code is grpc.StatusCode.ABORTED
    await globex.cancel("r", tenant="acme")
    assert {k: r.priority for k, r in (await rig.requests()).items()} == {("acme", "r"): 0}
    worker.allow()
    assert (await stream.result()).text == "abcabc"


async def test_being_displaced_from_a_full_queue_names_nobody(tmp_path):
    async with configured(tmp_path, **KEYS, max_waiting_requests=1, models={"echo": {}}) as rig:
        loser = await live(rig.client(GLOBEX))
        winner = await live(rig.client(ACME), "acme-merger")
        message = await outcome(loser.result())
        assert message.startswith("RESOURCE_EXHAUSTED") and "acme" not in message
        winner.cancel()


async def test_block_hashes_follow_the_key_s_tenant_and_the_cache_secret(tmp_path):
    async def hashes(**more):
        async with configured(tmp_path, **KEYS, **more) as rig:
            greeting = hello()
            greeting.abilities.prefix_cache = True
            worker = rig.attach(greeting)
            for key in (ACME, ACME, GLOBEX):
                await rig.client(key).generate([7] * 40, tenant="acme", max_tokens=1).result()
            return [set(place.block_hashes) for place in worker.places]

    first, again, other = await hashes()
    assert len(first) == len(other) == 2 and first == again and not first & other
    salted, again, _ = await hashes(cache_secret="pepper")
    assert len(salted) == 2 and salted == again and not salted & first


async def test_a_pickle_is_only_a_message_that_does_not_parse(rig, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return type(tmp_path).mkdir, (tmp_path / "unpickled",)

    call = rig.channel().unary_unary("/baton.v1.SchedulerService/Cancel")
    code = await call(pickle.dumps(MakesFolder()), metadata=bearer(ACME)).code()
    assert code is grpc.StatusCode.INVALID_ARGUMENT and not (tmp_path / "unpickled").exists()


async def test_prompts_and_keys_stay_out_of_logs_spans_and_errors(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    prompt, wrong = "my-private-words", "sk-wrong-5e1f7c"
    with Collector() as collector:
        for name, value in collector.env.items():
            monkeypatch.setenv(name, value)
        async with configured(tmp_path, **KEYS) as rig:
            await rig.worker()
            client = rig.client(ACME)
            streams = [
                client.generate(prompt, max_tokens=20, stop=prompt + "!"),
                client.generate(prompt, api_key=wrong, tenant="forged"),
                client.generate(prompt, api_key=WORKER),
                client.generate(prompt, priority=-9),
                client.generate(prompt, max_tokens=2**30),
            ]
            errors = [await outcome(stream.result()) for stream in streams]
            # A template may quote the prompt, to its sender alone.
            streams.append(client.generate(messages=[{"role": "oracle", "content": prompt}]))
            assert prompt in await outcome(streams[-1].result())
        traces = [collector.wait_for(stream.trace_id) for stream in streams]
    assert [error == "OK" for error in errors] == [True, False, False, False, False]
    assert traces[0].root.attributes["baton.tenant"] == "acme" and "w joined" in caplog.text
    seen = repr((errors, traces, caplog.text, client, streams))
    assert [word for word in (prompt, "5e1f7c", "forged") if word in seen] == []


@pytest.mark.parametrize(("keys", "named"), [(KEYS, ["'amce'"]), ({}, [])])
async def test_a_listed_tenant_with_no_key_is_warned_of(tmp_path, caplog, keys, named):
    async with configured(tmp_path, tenants={"amce": {}, "globex": {}}, **keys):
        warnings = [line for line in caplog.messages if line.startswith("no key names")]
    assert [line.rpartition(": ")[2] for line in warnings] == named


async def test_a_client_at_the_http_port_is_told_so_and_leaves_no_traceback(rig, caplog):
    async with AsyncClient(f"127.0.0.1:{rig.http_port}") as client:
        with pytest.raises(BatonError, match="an HTTP port; use the scheduler's --port"):
            await client.cluster()
    assert not [record for record in caplog.records if record.exc_info]
