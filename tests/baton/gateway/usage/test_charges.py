"""What is charged, beside what clients are told, with a real scheduler and gateway."""

import contextlib
from array import array

import pytest
from grpc import StatusCode

from baton.client import AsyncClient
from baton.v1 import scheduler_pb2 as pb
from tests.support.fakes import mock_servers as mock
from tests.support.fakes.scripted_server import Server
from tests.support.rigs import batch_rig
from tests.support.rigs.adapter_rig import engines
from tests.support.rigs.cells_rig import address, cells
from tests.support.rigs.gateway_rig import CHAT, HI, TEXT, gateway
from tests.support.rigs.server_rig import ask, serving, until
from tests.support.rigs.usage_rig import charged, counts, told

PROMPT = b"abcde" * 8
ANSWER = PROMPT[:20]


@pytest.fixture
async def rig():
    async with serving() as rig, gateway(address(rig)) as rig.caller:
        rig.echo = await rig.worker()
        yield rig


def hit_cache_from_now_on(worker):
    """It then says that it has computed only one token of each chunk."""
    step = worker._step

    def cached_step():
        if (report := step()) and report.batch.fresh:
            report.batch.fresh[:] = [1] * len(report.batch.fresh)
        return report

    worker._step = cached_step


def request(tenant, prompt=PROMPT, resume=None, **values):
    values = {"request_id": "r", "seed": 1, "max_tokens": 20, "tenant": tenant} | values
    if resume is not None:
        values["resume"] = {"token_ids": list(resume), "text_bytes": len(resume)}
    return ask(prompt, **values)


async def cut_off(many, message, tokens):
    """Its client gets that many new tokens, and cancels it."""
    handle = await many.open(message, tokens, credit_tokens=tokens)
    await many.send(cancels=[handle])
    return await many.result(handle)


async def test_stop_strings_choices_and_grpc_callers_add_up_to_what_they_were_told(rig):
    usual, usages = {"model": "echo", "prompt": "abcdefgh" * 5, "max_tokens": 20}, []
    hit_cache_from_now_on(rig.echo)
    for fields in ({"stop": ["de", "zz"]}, {"n": 3}, {"n": 2, "stop": "ha"}, {"stop": "zz"}):
        for _ in range(2):  # an id that is used again is another request
            body = usual | fields | {"request_id": "same", "seed": 5}
            usages.append((await rig.caller.post(TEXT, body)).json["usage"])
        streamed = usual | fields | {"stream": True, "stream_options": {"include_usage": True}}
        usages.append((await rig.caller.post(TEXT, streamed)).events[-2]["usage"])
    usages.append((await rig.many().run(ask("abc", max_tokens=50, stop=["ca"]))).ended.usage)
    usages.append([each async for each in rig.stub.Generate(ask("abc", max_tokens=7))][-1].usage)
    assert (await rig.caller.post(TEXT, usual | {"top_p": 7})).status == 400
    assert [usage["completion_tokens"] for usage in usages[:12:3]] == [5, 60, 18, 20]
    assert told(*usages)["cached_tokens"] > 0
    assert await charged(rig.caller) == told(*usages)


async def test_a_finish_takes_nothing_off_and_no_token_is_sent_past_a_stop_string(rig):
    digest = (await rig.stub.ListModels(pb.ListModelsRequest())).models[0].text_digest
    values = {"packed_prompt": array("i", [*b"abc"]).tobytes(), "max_tokens": 900}
    values["front_end"] = {"text_digest": digest, "may_finish": True}
    many = rig.many()
    handle = await many.open(ask(tenant="early", **values), 30, credit_tokens=30)
    await many.send(finishes=[pb.Finish(handle=handle, output_tokens=1)] * 2)
    await many.result(handle)
    stopped = await many.run(ask(tenant="stop", front_end_stops={"stop": ["ca"]}, **values))
    assert (stopped.token_ids, stopped.text) == ([*b"abca"], "")
    assert await charged(rig.caller, tenant="early") == counts(1, 3, 0, 30)
    assert await charged(rig.caller, tenant="stop") == told(stopped.ended.usage)
    for bad in (
        ask("a", front_end_stops={"stop": ["a"]}),
        ask(front_end_stops={"stop": [""]}, **values),
        ask(front_end_stops={"markers": ["<m>"] * 17}, **values),
        ask("a", choice={"group": "g", "index": 1024}),
    ):
        assert (await many.run(bad)).code is StatusCode.INVALID_ARGUMENT


async def test_a_cancelled_answer_pays_for_what_was_sent_and_one_never_begun_is_free():
    async with serving() as rig, gateway(address(rig)) as caller:
        worker, many = await rig.worker(steps=0), rig.many()
        await cut_off(many, request("waited"), 0)
        worker.allow()
        await cut_off(many, request("left"), 7)
        assert await charged(caller) == await charged(caller, tenant="left") == counts(1, 40, 0, 7)


@pytest.mark.parametrize("written", [False, True], ids=["at once", "once it is all written"])
async def test_an_answer_counts_once_however_often_it_is_resumed_and_gets_no_cheaper(rig, written):
    many = rig.many()
    await cut_off(many, request("t"), 9)
    assert await charged(rig.caller) == counts(1, 40, 0, 9)
    hit_cache_from_now_on(rig.echo)
    left = await many.open(request("t", resume=ANSWER[:5]), 8, credit_tokens=8)
    if written:  # then a resume does not replace it, and it is counted when its caller lets go
        await rig.idle()
    last = await many.run(request("t", resume=ANSWER[:13]))
    await many.send(cancels=[left])
    await many.result(left)
    assert await charged(rig.caller) == told(last.ended.usage) == counts(1, 40, 0, 20)


async def test_a_claimed_resume_lowers_no_charge(rig):
    async def charge(tenant, *later, is_cut_off=True):
        if is_cut_off:
            await cut_off(many, request(tenant), 10)
        for values in later:
            assert (await many.run(request(tenant, **values))).code is StatusCode.OK
        total = await charged(rig.caller, tenant=tenant)
        return total["requests"], total["prompt_tokens"], total["output_tokens"]

    many, honest = rig.many(), {"resume": ANSWER[:10]}
    assert await charge("made up", honest, is_cut_off=False) == (1, 40, 20)
    assert await charge("after the end", {}, honest, is_cut_off=False) == (2, 80, 40)
    assert await charge("many times", honest, honest, honest) == (3, 120, 60)
    assert await charge("no resume", {}) == (2, 80, 30)
    assert await charge("other tokens", {"resume": b"z" * 10}) == (2, 80, 30)
    assert await charge("more tokens", {"resume": ANSWER[:10] + b"why?"}) == (2, 80, 30)
    assert await charge("other prompt", honest | {"prompt": PROMPT[:-1] + b"!"}) == (2, 80, 30)
    assert await charge("other seed", honest | {"seed": 2}) == (2, 80, 30)
    choices = [
        {"prompt": bytes([65 + n]) * 40, "choice": {"group": "g", "index": n}} for n in (0, 1)
    ]
    assert await charge("other choices", *choices, is_cut_off=False) == (2, 80, 40)


async def test_an_answer_whose_end_was_lost_counts_once_and_so_does_a_line_that_runs_again(rig):
    many, lost = rig.many(), rig.many()
    await many.run(request("moved"))
    await many.send(cancels=[1])  # as from a gateway that took the cell for dead
    await many.run(request("moved", resume=ANSWER[:5]))

    await lost.run(request("broke"))
    await lost.open(request("open"), 1, credit_tokens=1)
    lost.call.cancel()
    await until(lambda: requests_of(rig.caller, "open"))
    await many.run(request("broke", resume=ANSWER[:5]))

    for request_id in ("line-1", "line-1", "line-1#2", "line-2"):
        await many.run(request("batch", batch_id="b", request_id=request_id))
    for tenant in ("moved", "broke"):
        assert await charged(rig.caller, tenant=tenant) == counts(1, 40, 0, 20)
    assert await charged(rig.caller, tenant="batch") == counts(2, 80, 0, 40)


async def test_a_batch_that_another_gateway_finishes_is_charged_what_its_results_say(monkeypatch):
    batch_rig.shorten_waits(monkeypatch)
    body = {"prompt": "abc", "max_tokens": 20, "seed": 1}
    lines = [batch_rig.line(str(n), **body, n=1 + n % 2) for n in range(4)]
    async with serving() as rig:
        worker = await rig.worker(steps=0)
        async with gateway(address(rig)) as first:
            batch = await batch_rig.start(first.sdk, lines)
            await rig.state(lambda model: model.running + model.waiting == 6)
            worker.allow(8)
            await rig.state(lambda model: all(each.output_tokens for each in model.requests))
        await rig.state(lambda model: not model.requests)
        worker.allow()
        async with gateway(address(rig)) as second:
            batch = await batch_rig.ended(second.sdk, batch)
            results = await batch_rig.read(second.sdk, batch.output_file_id)
            usages = [each["response"]["body"]["usage"] for each in results]
            assert await charged(second) == told(*usages) == counts(4, 12, 0, 120)
        assert len(worker.places) == 12


async def requests_of(caller, tenant):
    return (await charged(caller, tenant=tenant))["requests"]


@pytest.mark.parametrize("how", ["stops", "is left"])
async def test_an_answer_counts_once_across_cells_and_gateways(how):
    async with contextlib.AsyncExitStack() as stack:
        rigs = await stack.enter_async_context(cells())
        addresses = [address(rig) for rig in rigs]
        callers = [await stack.enter_async_context(gateway(addresses)) for _ in range(2)]
        old, new = [await stack.enter_async_context(AsyncClient(each)) for each in addresses]
        await rigs[0].worker(steps=8)
        await rigs[1].worker()
        assert await charged(callers[0]) == counts()
        stream = old.generate(list(PROMPT), max_tokens=20)
        await until(lambda: stream.received == 8)
        if how == "stops":
            await rigs[0].stop()
            await until(lambda: requests_of(callers[0], ""))
        stream.move_to(new)
        usage = (await stream.result()).usage
        for caller in callers:
            assert await charged(caller) == told(usage) == counts(1, 40, 0, 20)


async def test_passthroughs_and_embeddings_are_charged_as_their_server_counts():
    async with engines() as cluster, gateway(address(cluster.rig)) as caller:
        server = mock.Vllm()
        server.embeds = True
        await cluster.add(server)
        body = {"messages": HI, "max_tokens": 4, "use_beam_search": True}
        streamed = body | {"stream": True, "stream_options": {"include_usage": True}}
        usages = [
            (await caller.post(CHAT, body)).json["usage"],
            (await caller.post(CHAT, streamed)).events[-2]["usage"],
            (await caller.post("/v1/embeddings", {"input": "hello"})).json["usage"],
        ]
        server.failures = [mock.error(400)]
        assert (await caller.post(CHAT, body)).status == 400
        assert [call.path for call in server.calls] == [CHAT, CHAT, "/v1/embeddings", CHAT]
        assert await charged(caller) == told(*usages)


async def test_each_of_several_prompts_is_a_request_even_if_they_are_the_same(rig):
    body = {"model": "echo", "prompt": ["abc", "abc", "de"], "max_tokens": 2}
    assert (await rig.caller.post(TEXT, body)).status == 200
    assert await charged(rig.caller) == counts(3, 8, 0, 6)


@pytest.mark.parametrize(
    ("body", "prompt_tokens"),
    [(b" " * 2000, 500), (b'{"url":"data:image/png;base64,%b"}' % (b"A" * 10**5), 1032)],
    ids=["text", "image"],
)
async def test_a_passthrough_that_is_left_uncounted_is_charged_by_its_size(body, prompt_tokens):
    async with serving() as rig, gateway(address(rig)) as caller:
        server, many = await Server.join(rig, passthrough=True), rig.many()
        passthrough = {"path": CHAT, "body": body, "prompt_tokens": 1}
        handle = await many.open(ask(passthrough=passthrough, max_tokens=5))
        server.relay((await server.order("place")).attempt, b"x", status=200)
        await rig.state(lambda model: model.requests[0].output_tokens)
        await many.send(cancels=[handle])
        usage = (await many.result(handle)).ended.usage
        assert (await charged(caller))["prompt_tokens"] == usage.prompt_tokens == prompt_tokens
