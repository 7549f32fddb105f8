"""Requests that only the model's own server can read."""

import asyncio
import json

from grpc import StatusCode

from baton.gateway import catalog
from baton.gateway.pipeline import generation
from baton.gateway.reading.passthrough import MEDIA_TOKENS
from baton.v1.scheduler_pb2 import ModelOffer
from tests.support.rigs.gateway_rig import CHAT, HI, TEXT

TOOLS = {"model": "served", "messages": HI, "tools": [{"type": "function"}]}


async def passed(caller, scheduler, body, pieces=(b"{}",), *, path=CHAT, end=StatusCode.OK, **head):
    call = asyncio.create_task(caller.post(path, body))
    start = await scheduler.accept()
    head = {"status": 200, "content_type": "application/json"} | head
    for index, piece in enumerate(pieces):
        scheduler.reply(start, piece, **({} if index else head))
    scheduler.end(start, end, message="lost")
    return start.request, await call


async def test_the_server_gets_all_but_the_fields_of_baton(caller, scheduler):
    own = {"priority": 3, "tenant": "t", "service_tier": "flex"}
    theirs = TOOLS | {"model": "alias", "n": 2, "max_tokens": 50, "temperature": "its own to judge"}
    request, _ = await passed(caller, scheduler, theirs | own)
    assert (request.passthrough.path, json.loads(request.passthrough.body)) == (CHAT, theirs)
    assert (request.priority, request.tenant, request.sampling.max_tokens) == (3, "t", 100)


async def test_whatever_the_scheduler_cannot_serve_goes_through(caller, scheduler):
    for path, body in [
        (CHAT, {"model": "served", "messages": HI, "guided_regex": "a+"}),
        (CHAT, {"model": "served", "messages": HI, "logprobs": True}),
        (CHAT, {"model": "lora", "messages": HI}),
        (CHAT, {"model": "opaque", "messages": HI}),
        (TEXT, {"model": "opaque", "prompt": [1, 2]}),
        (TEXT, {"model": "not-joined-yet", "prompt": "a", "suffix": "b"}),
    ]:
        request, _ = await passed(caller, scheduler, body, path=path)
        assert (request.model, json.loads(request.passthrough.body)) == (body["model"], body)


async def test_what_was_offered_is_kept_while_a_new_scheduler_waits_for_workers(
    caller, scheduler, monkeypatch
):
    monkeypatch.setattr(catalog, "FRESH_S", 0)
    joining = [ModelOffer(name="opaque", context_tokens=8192)]
    for offers in ([], joining, []):
        request, _ = await passed(caller, scheduler, {"model": "opaque", "messages": HI})
        assert request.HasField("passthrough")
        scheduler.offers = offers


async def test_a_refusal_while_the_first_worker_joins_waits_to_see_what_it_offers(
    caller, scheduler, monkeypatch
):
    monkeypatch.setattr(generation, "KEEP_ALIVE_S", 0.01)
    scheduler.offers = [ModelOffer(name="opaque", context_tokens=8192)]
    body = {"messages": HI, "stream": True}
    response, first = await asyncio.gather(
        caller.session.post(caller.url + CHAT, json=body), scheduler.accept()
    )
    asked = []

    class Offers(list):
        """The worker is in by the third look."""

        def __iter__(self):
            asked.append(ModelOffer(name="opaque", context_tokens=8192, passthrough=len(asked) > 1))
            return iter(asked[-1:])

    scheduler.offers = Offers()
    scheduler.end(first, StatusCode.INVALID_ARGUMENT)
    again = await scheduler.accept()
    assert json.loads(again.request.passthrough.body) == body
    assert again.request.request_id == first.request.request_id
    scheduler.reply(again, b"too long", status=400, content_type="text/plain")
    scheduler.end(again)
    error = json.loads((await response.text()).split("data: ")[-1])["error"]
    assert (error["type"], error["message"]) == ("invalid_request_error", "too long")


async def test_an_estimate_counts_an_image_and_not_its_bytes(caller, scheduler):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 400_000}}
    chat = [{"role": "user", "content": [image, {"type": "text", "text": "four" * 100}]}]
    request, _ = await passed(caller, scheduler, {"model": "served", "messages": chat})
    assert 100 < request.passthrough.prompt_tokens - MEDIA_TOKENS < 120
    assert not request.sampling.HasField("max_tokens")


async def test_a_reply_comes_back_intact_even_if_it_is_an_error(caller, scheduler):
    for status, kind in [(200, "text/event-stream"), (422, "text/plain; charset=latin-1")]:
        pieces = [b"data: \xe9", b"\r\n\r\n"]
        request, got = await passed(
            caller, scheduler, TOOLS, pieces, status=status, content_type=kind
        )
        assert (got.status, got.headers["Content-Type"]) == (status, kind)
        assert (got.data, got.headers["X-Request-Id"]) == (b"".join(pieces), request.request_id)


async def test_a_reply_that_is_cut_off_never_looks_whole(caller, scheduler):
    _, got = await passed(caller, scheduler, TOOLS, [b'{"id'], end=StatusCode.UNAVAILABLE)
    assert (got.status, got.error["code"]) == (502, "answer_lost")
    events = {"end": StatusCode.ABORTED, "content_type": "text/event-stream"}
    _, got = await passed(caller, scheduler, TOOLS, [b"data: 1"], **events)
    assert (got.events[0], got.events[1]["error"]["message"]) == (1, "lost")
    _, got = await passed(caller, scheduler, TOOLS, [])
    assert (got.status, got.error["code"]) == (502, "bad_reply")


async def test_a_servers_refusal_of_a_long_prompt_gains_the_words_that_clients_look_for(
    caller, scheduler
):
    error = {"code": 400, "message": "request exceeds the available context size", "n_ctx": 8}
    for message, is_too_long in [(error["message"], True), ("bad tool", False)]:
        data = json.dumps({"error": error | {"message": message}}).encode()
        _, got = await passed(caller, scheduler, TOOLS, [data], status=400)
        assert got.error["message"].endswith(message) and got.error["n_ctx"] == 8
        assert ("prompt is too long" in got.error["message"]) == is_too_long
        assert (got.data == data) != is_too_long


async def test_a_reply_that_is_held_up_is_kept_alive_between_its_events(
    caller, scheduler, monkeypatch
):
    monkeypatch.setattr(generation, "KEEP_ALIVE_S", 0.002)
    call = asyncio.ensure_future(caller.session.post(caller.url + CHAT, json=TOOLS))
    start = await scheduler.accept()
    scheduler.reply(start, b"data: 1", status=200, content_type="text/event-stream")
    content = (await call).content
    await asyncio.sleep(0.02)  # a comment now would be inside the event
    scheduler.reply(start, b"2\n\n")
    assert await content.readuntil(b"waiting") == b"data: 12\n\n: waiting"
