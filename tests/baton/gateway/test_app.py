"""The gateway before a real scheduler: keys, TLS, traces, probes, and stopping."""

import asyncio
import contextlib
import ssl

import aiohttp
import pytest

from baton.errors import StartupError
from baton.gateway import app
from baton.gateway.pipeline import generation
from scheduler_svc.server.settings import ModelEntry
from tests.support.collector import Collector
from tests.support.fakes import mock_servers as mock
from tests.support.fakes.echo_worker import hello
from tests.support.rigs.adapter_rig import engines
from tests.support.rigs.gateway_rig import CHAT, HI, TEXT, gateway
from tests.support.rigs.secured import ACME, KEYS, Authority, configured
from tests.support.rigs.server_rig import serving, until

ASK = {"prompt": "ab", "max_tokens": 4}
TRACE_ID, CALLER_ID = "12" * 16, "34" * 8


def address(rig):
    return f"127.0.0.1:{rig.port}"


async def test_it_is_ready_when_its_scheduler_is():
    async with serving() as rig, gateway(address(rig)) as caller:
        assert [(await caller.get(p)).status for p in ("/healthz", "/readyz")] == [200, 503]
        await rig.worker()
        assert [(await caller.get(p)).status for p in ("/readyz", "/health")] == [200, 200]


async def test_with_no_scheduler_it_lives_and_says_503(scheduler):
    await scheduler.stop()
    async with gateway(scheduler.address) as caller:
        assert [(await caller.get(p)).status for p in ("/healthz", "/readyz")] == [200, 503]
        for got in (await caller.get("/v1/models"), await caller.post(TEXT, ASK)):
            assert (got.status, got.headers["Retry-After"]) == (503, "1")


async def test_the_schedulers_refusals_are_put_in_openai_terms():
    async with serving() as rig, gateway(address(rig)) as caller:
        await rig.worker()
        error = (await caller.post(TEXT, ASK | {"top_p": 2})).error
        assert (error["param"], error["message"][:15]) == ("top_p", "top_p must be a")
        got = await caller.post(TEXT, ASK | {"model": "other"})
        assert (got.status, got.error["code"]) == (404, "model_not_found")


async def test_each_way_of_passing_the_context_has_the_code_that_clients_look_for():
    """The gateway knows these refusals by their wording."""
    async with serving() as rig, gateway(address(rig)) as caller:
        greeting = hello()
        greeting.model.context_tokens = 32
        rig.attach(greeting)
        await rig.state(lambda model: model.ready)
        for body, words in [
            ({"max_tokens": 31, "stream": True}, "plus max_tokens"),
            ({"prompt": [1] * 32, "max_tokens": None}, "plus an answer"),
            ({"prompt": "x" * 2**20}, "has more tokens"),  # it is not even tokenized to its end
        ]:
            got = await caller.post(TEXT, ASK | body)
            assert (got.status, got.error["code"]) == (400, "context_length_exceeded")
            assert words in got.error["message"]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_request_that_came_before_its_server_is_passed_to_it(monkeypatch, stream):
    monkeypatch.setattr(generation, "KEEP_ALIVE_S", 0.01)
    async with (
        engines(models={mock.MODEL: ModelEntry()}) as cluster,
        gateway(address(cluster.rig)) as caller,
    ):
        body = {"messages": HI, "max_tokens": 4, "stream": stream, "request_id": "early"}
        call = asyncio.ensure_future(caller.session.post(caller.url + CHAT, json=body))
        await cluster.rig.state(lambda model: model.waiting, mock.MODEL)
        if stream:
            await call  # its head has been sent
        server = await cluster.add(mock.OpenAi(), context_tokens=64, max_sequences=1)
        response = await call
        data = await response.read()
    assert (response.status, response.headers["X-Request-Id"]) == (200, "early")
    if stream:
        assert data.replace(b": waiting\n\n", b"") == server.sent
    else:
        assert b'"content": "%s"' % bytes(mock.reference(b"hi", 4)) in data


async def test_a_field_is_refused_by_name_even_if_it_came_before_any_worker():
    async with serving(models={"echo": ModelEntry()}) as rig, gateway(address(rig)) as caller:
        call = asyncio.create_task(caller.post(TEXT, ASK | {"suffix": "}"}))
        await rig.state(lambda model: model.waiting)
        await rig.worker()
        assert (await call).error["param"] == "suffix"


async def test_any_key_will_do_while_the_scheduler_has_none():
    async with serving() as rig, gateway(address(rig)) as caller:
        await rig.worker()
        for key in ("EMPTY", "not needed", "é"):
            assert (await caller.post(TEXT, ASK, {"Authorization": f"Bearer {key}"})).status == 200


async def test_a_key_decides_the_tenant_and_how_urgent_it_may_be(tmp_path):
    async with (
        configured(tmp_path, **KEYS) as rig,
        gateway(address(rig), needs_keys=True) as caller,
    ):
        worker = await rig.worker(steps=0)
        for value in ("", "Bearer sk-wrong", "Bearer é", f"Bearer {ACME} x", f"Basic {ACME}"):
            headers = {"Authorization": value}
            listed = await caller.get("/v1/models", headers=headers)
            for got in (listed, await caller.post(TEXT, b"never read", headers)):
                assert (got.status, got.error["code"]) == (401, "invalid_api_key")
        acme = {"Authorization": f"Bearer {ACME}"}
        assert (await caller.post(TEXT, ASK | {"priority": -6}, acme)).status == 403
        body = ASK | {"tenant": "globex", "request_id": "r"}
        call = asyncio.create_task(caller.post(TEXT, body, acme))
        assert list(await until(rig.requests)) == [("acme", "r")]
        worker.allow()
        assert (await call).json["choices"][0]["text"] == "abab"


async def test_it_listens_beyond_loopback_only_if_the_scheduler_has_keys(tmp_path, monkeypatch):
    def stop(*_, **__):
        raise StartupError("past the guard")

    async def outcome(scheduler, **values):
        with pytest.raises(StartupError) as caught:
            async with gateway(scheduler, **values):
                pass
        return str(caught.value)

    monkeypatch.setattr(app, "is_loopback", lambda _: False)
    monkeypatch.setattr(app, "serve_http", stop)
    async with serving() as rig:
        assert "has none: change --host, or pass --insecure" in await outcome(address(rig))
        assert await outcome(address(rig), insecure=True) == "past the guard"
    async with configured(tmp_path, **KEYS) as rig:
        assert await outcome(address(rig)) == "past the guard"
    monkeypatch.setattr(app, "KEY_CHECK_S", 0)
    assert "does not answer" in await outcome(address(rig))


async def test_a_port_that_needs_keys_is_closed_while_the_scheduler_has_none(scheduler):
    async with gateway(scheduler.address, needs_keys=True) as caller:
        got = await caller.post(TEXT, ASK, {"Authorization": "Bearer any"})
        assert (got.status, got.error["code"], scheduler.calls) == (403, "keys_needed", 0)


async def test_it_serves_https(scheduler, tmp_path):
    tls = Authority(tmp_path).issue()
    async with gateway(scheduler.address, https_cert=tls.cert, https_key=tls.key) as caller:
        got = await caller.get("/v1/models", ssl=ssl.create_default_context(cafile=tls.ca))
        assert got.json["data"][0]["id"] == "own"


@pytest.mark.parametrize("gateway_exports", [True, False])
async def test_the_callers_trace_goes_on_through_the_gateway(monkeypatch, gateway_exports):
    with Collector() as collector:
        for name, value in collector.env.items():
            monkeypatch.setenv(name, value)
        async with serving() as rig:
            if not gateway_exports:
                monkeypatch.undo()
            async with gateway(address(rig)) as caller:
                await rig.worker()
                got = await caller.post(TEXT, ASK, {"traceparent": f"00-{TRACE_ID}-{CALLER_ID}-01"})
                fresh = await caller.post(TEXT, ASK)
    assert got.headers["X-Trace-Id"] == TRACE_ID
    assert "baton.request" in [span.name for span in collector.spans[fresh.headers["X-Trace-Id"]]]
    trace = collector.wait_for(TRACE_ID)
    root = trace.root
    assert (root.parent_id, root.attributes["gen_ai.response.id"]) == (CALLER_ID, got.json["id"])
    if gateway_exports:
        assert (root.name, root.resource["service.name"]) == (f"POST {TEXT}", "baton-gateway")
        assert trace.names == ["baton.request"]
    else:
        assert root.name == "baton.request"


@pytest.mark.parametrize("in_time", [True, False])
async def test_a_stop_lets_open_answers_finish_for_a_while(scheduler, in_time):
    async with contextlib.AsyncExitStack() as stack:
        rig = gateway(scheduler.address, drain_timeout_s=60 if in_time else 0)
        url = (await stack.enter_async_context(rig)).url
        async with aiohttp.ClientSession() as session:
            call = asyncio.ensure_future(session.post(url + TEXT, json=ASK | {"stream": True}))
            start = await scheduler.accept()
            scheduler.emit(start, [1], "x")
            response = await call
            stopping = asyncio.create_task(stack.aclose())
            with pytest.raises(aiohttp.ClientConnectionError):
                while True:
                    await session.get(f"{url}/healthz", headers={"Connection": "close"})
            if in_time:
                scheduler.end(start)
            last = (await response.text()).split("data: ")[-1]
            assert ("[DONE]" if in_time else "the gateway has stopped") in last
            await stopping
