"""`baton explain` and `baton top`, against a real server."""

import asyncio
import os
import pty
import re
import signal
import subprocess
import time

import grpc
import pytest
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from baton.v1 import insight_pb2 as pb
from baton.v1.insight_pb2_grpc import InsightServiceStub
from scheduler_svc.core.settings import Targets
from scheduler_svc.server.requests import output_processor
from scheduler_svc.server.rpc import responses
from scheduler_svc.server.settings import ApiKey
from tests.support.cluster import BATON
from tests.support.commands import baton
from tests.support.rigs.server_rig import ask, serving


async def run(rig, *arguments):
    return await asyncio.to_thread(baton, *arguments, f"--scheduler=127.0.0.1:{rig.port}")


async def found(rig, *arguments):
    stories = (await run(rig, "explain", "--json", *arguments)).json()["stories"]
    return [story["summary"]["request_id"] for story in stories]


async def preempt(rig):
    """Leaves batch-17 on its way out, for chat."""
    worker = await rig.worker("decode-0", max_sequences=1, host_blocks=99, steps=2)
    many = rig.many()
    batch = ask("secret", max_tokens=6, priority=10, request_id="batch-17", tenant="[red]t")
    handles = [await many.open(batch, tokens=2)]
    handles.append(await many.open(ask("cd", max_tokens=2, request_id="chat")))
    await rig.reach("chat", "prefilling")
    return worker, many, handles


async def test_explain_tells_of_a_live_request_and_of_one_that_has_ended():
    targets = {0: Targets(ttft_slo_ms=0.1)}
    async with serving(preemption_mode="swap", priorities=targets) as rig:
        worker, many, handles = await preempt(rig)
        live = (await run(rig, "explain", "batch-17")).out
        worker.allow()
        _, chat = [await many.result(handle) for handle in handles]
        ended = (await run(rig, "explain", "batch-17")).out
        winner = (await run(rig, "explain", chat.ended.trace_id)).out
    assert "batch-17 (echo, priority 10, tenant [red]t)" in live
    assert re.search(r"yielded for .* so far to chat \(priority 0\), which lacked a slot", live)
    assert re.search(r"meanwhile waited .* so far: decode-0 has no free sequence slot", live)
    assert "so far" not in ended and "secret" not in ended
    assert "it was swapped out, at a cost of" in ended
    assert "finished (length) with 6 tokens" in ended
    assert "decode-0 had no free sequence slot; swapped out batch-17 (priority 10)" in winner
    assert "(missed its target of 0.1 ms)" in winner


async def test_another_tenant_s_request_with_the_same_id_takes_nothing_from_a_story():
    async with serving(preemption_mode="swap") as rig:
        worker, many, handles = await preempt(rig)
        await many.run(ask(b"x", request_id="chat", tenant="b", priority=20), timeout_ms=20)
        worker.allow()
        _, chat = [await many.result(handle) for handle in handles]
        assert "swapped out batch-17" in (await run(rig, "explain", chat.ended.trace_id)).out


async def test_the_slowest_are_found_by_measure_tenant_and_time():
    async with serving() as rig:
        worker, many = await rig.worker(steps=1), rig.many()
        long = await many.open(ask(b"a", max_tokens=2, request_id="long", tenant="a"), tokens=1)
        late = await many.open(ask(b"a", max_tokens=1, request_id="late", tenant="b"))
        assert set(await found(rig, "--slowest")) == {"long", "late"}
        assert await found(rig, "--slowest", "--by=duration", "--count=1") == ["long"]
        worker.allow()
        await asyncio.gather(many.result(long), many.result(late))
        between = f"{time.time():.6f}"
        await many.run(ask(b"a", max_tokens=1, request_id="late", tenant="c"))
        stories = (await run(rig, "explain", "--slowest", "--json")).json()["stories"]
        times_ms = [story["summary"]["ttft_ms"] for story in stories]
        assert len(times_ms) == 3 and times_ms == sorted(times_ms, reverse=True)
        assert await found(rig, "--slowest", "--by=tpot") == ["long"]
        assert await found(rig, "--slowest", "--tenant=a", "--since=10m") == ["long"]
        assert await found(rig, "--slowest", f"--since={between}") == ["late"]
        assert len(await found(rig, "--slowest", f"--until={between}")) == 2
        assert await found(rig, "late") == ["late", "late"]
        assert await found(rig, "late", "--tenant=c") == ["late"]
        assert "No live or recent" in (await run(rig, "explain", "--slowest", "--until=1h")).out


async def test_a_refused_request_is_explained_without_its_prompt():
    async with serving() as rig:
        await rig.worker()
        await rig.many().run(
            ask(messages=[{"role": "oracle", "content": "secret"}], request_id="r")
        )
        out = (await run(rig, "explain", "r")).out
    assert "ended with INVALID_ARGUMENT: the prompt was refused" in out and "secret" not in out


async def test_a_resumed_answer_says_so_and_misses_no_target_for_its_first_token():
    async with serving() as rig:
        await rig.worker()
        resume = {"token_ids": list(b"a"), "text_bytes": 1}
        await rig.many().run(
            ask(b"ab", max_tokens=2, seed=1, request_id="r", ttft_slo_ms=1e-6, resume=resume)
        )
        out = (await run(rig, "explain", "r")).out
    assert "when it was resumed" in out and "finished (length)" in out and "missed" not in out


async def test_the_time_in_which_a_client_did_not_read_is_no_part_of_its_tpot(monkeypatch):
    for module in (output_processor, responses):
        monkeypatch.setattr(module, "HOLD_AHEAD_TOKENS", 4)
    async with serving() as rig:
        await rig.worker()
        many = rig.many()
        handle = await many.open(ask(b"ab", max_tokens=200, request_id="r"), credit_tokens=1)
        await rig.reach("r", "paused")
        stub, question = InsightServiceStub(rig.channel()), pb.ExplainRequest(request_id="r")
        early, later = [(await stub.Explain(question)).stories[0].summary for _ in range(2)]
        await many.call.done_writing()
        await many.result(handle)
        (story,) = (await stub.Explain(question)).stories
    assert early.tpot_ms == pytest.approx(later.tpot_ms) and early.duration_ms < later.duration_ms
    unread_ms = sum(line.duration_ms for line in story.lines if "not reading" in line.text)
    later_ms = story.summary.duration_ms - story.summary.ttft_ms
    assert unread_ms and story.summary.tpot_ms * 199 == pytest.approx(later_ms - unread_ms, abs=0.5)


async def test_bad_questions_get_one_clear_line():
    async with serving() as rig:
        for arguments, words in (
            (["nobody"], "no live or recent request has the id or trace id 'nobody'"),
            ([], "either a request's id or --slowest"),
            (["r", "--slowest"], "either a request's id or --slowest"),
            (["r", "--since=1m"], "go with --slowest"),
            (["--slowest", "--since=teatime"], "--since must be a time ago such as"),
            (["--slowest", "--since=1m", "--until=2m"], "--since must be before --until"),
        ):
            done = await run(rig, "explain", *arguments)
            assert done.status and words in done.err and done.err.count("\n") == 1
        stub = InsightServiceStub(rig.channel())
        for values in ({"count": 101}, {"by": 9}, {"since_unix_s": float("nan")}):
            call = stub.ListSlowest(pb.ListSlowestRequest(**values))
            assert await call.code() is grpc.StatusCode.INVALID_ARGUMENT


async def test_reflection_lists_the_service():
    async with serving() as rig:
        stub = reflection_pb2_grpc.ServerReflectionStub(rig.channel())
        call = stub.ServerReflectionInfo([reflection_pb2.ServerReflectionRequest(list_services="")])
        services = (await call.read()).list_services_response.service
    assert "baton.v1.InsightService" in [service.name for service in services]


@pytest.mark.parametrize("arguments", [["top"], ["explain", "r"], ["explain", "--slowest"]])
async def test_a_tenant_may_not_look(arguments):
    async with serving(api_keys=(ApiKey(key="t" * 32, tenant="acme"),)) as rig:
        done = await run(rig, *arguments, "--api-key", "t" * 32)
    assert done.status and "role operator" in done.err


async def test_top_shows_queues_workers_latencies_and_preemptions():
    async with serving(priorities={10: Targets(ttft_slo_ms=600_000)}) as rig:
        await preempt(rig)
        seen = (await run(rig, "top", "--json")).json()
        text = (await run(rig, "top")).out
    assert seen["cluster"]["models"][0]["workers"][0]["sequences"] == 1
    (model,) = seen["activity"]["models"]
    queues = [(q["priority"], q["tenant"], q["waiting"], q["running"]) for q in model["queues"]]
    assert queues == [(0, "", 0, 1), (10, "[red]t", 1, 0)]
    assert model["output_tokens_per_s"] > 0 and model["workers"][0]["step_ms"] == 1
    ttft = model["priorities"][0]["ttft"]
    assert (ttft["count"], ttft["target_ms"], ttft["attainment"]) == (1, 600_000, 1)
    rows = [" ".join(line.split()) for line in text.splitlines()]
    for pattern in (
        r"10 \[red\]t 1 0 ",
        r"decode-0 mixed healthy \.{10} 0% 1/1 1.0 ms",
        r"10 TTFT 1 .* 600.0 s 100.0%",
        r"\S+ batch-17 \(10\) pause chat \(0\) decode-0",
    ):
        assert any(re.match(pattern, row) for row in rows), text


async def test_explain_finds_a_sessions_turns_in_order_whether_they_are_live_or_not():
    async with serving() as rig:
        await rig.worker(steps=3)
        many = rig.many()
        for name, tenant, session_id in (("one", "a", "s"), ("two", "b", "s"), ("x", "a", "t")):
            turn = ask(b"a", max_tokens=1, request_id=name, tenant=tenant, session_id=session_id)
            await many.run(turn)
        await many.open(ask(b"a", request_id="live", tenant="a", session_id="s"))
        assert await found(rig, "--session=s") == ["one", "two", "live"]
        assert await found(rig, "--session=s", "--tenant=a") == ["one", "live"]
        assert "has the session 'u'" in (await run(rig, "explain", "--session=u")).err
        assert "either" in (await run(rig, "explain", "one", "--session=s")).err


async def test_top_on_a_terminal_follows_the_cluster_and_outlasts_its_scheduler():
    screen, terminal = pty.openpty()

    def read_until(words):
        seen = b""
        while words not in seen:
            seen += os.read(screen, 65536)

    async with serving() as rig:
        command = [*BATON, "top", f"--scheduler=127.0.0.1:{rig.port}", "--refresh-s=0.1"]
        env = os.environ | {"TERM": "xterm", "COLUMNS": "100", "LINES": "30"}
        top = await asyncio.create_subprocess_exec(
            *command, stdin=subprocess.DEVNULL, stdout=terminal, env=env
        )
        os.close(terminal)
        await asyncio.to_thread(read_until, b"No worker has joined")
        await rig.worker("decode-7")
        await asyncio.to_thread(read_until, b"decode-7")
    await asyncio.to_thread(read_until, b"Out of date")
    top.send_signal(signal.SIGINT)
    assert await top.wait() == 0
    os.close(screen)
