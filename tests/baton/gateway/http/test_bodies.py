"""Big bodies are read in another process, and mean what small ones do."""

import asyncio
import json
import os

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.gateway.http import bodies, json_body
from baton.gateway.http.errors import ApiError
from baton.v1.worker_pb2 import Tokenizer
from tests.support.rigs.gateway_rig import CHAT, HI, TEXT, gateway
from tests.support.rigs.server_rig import until

MANY = [[]] * bodies.MAX_INLINE_VALUES
texts = st.text('a\\",:[]{}é', max_size=4)
values = st.recursive(
    st.none() | st.integers() | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=6,
)


def outcome(parse, data):
    try:
        return dict(parse(data))
    except ApiError as error:
        return error.message


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(st.dictionaries(texts, values, max_size=3), st.integers(0, 99), texts)
def test_field_by_field_a_body_reads_as_it_does_whole(body, at, damage):
    text = json.dumps(body, ensure_ascii=False)
    at %= len(text) + 1
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_body, "_LARGE_FIELD_BYTES", 4)
        patch.setattr(json_body, "_SCAN_BYTES", 7)
        lazy = json_body.parse_lazily(text.encode())
        assert isinstance(lazy, dict) == (not body)
        assert json.loads(json_body.serialize(lazy, lazy)) == body
        for data in (text, text[:at], text[:at] + damage + text[at:]):
            whole = outcome(json_body.parse, data.encode())
            assert outcome(json_body.parse_lazily, data.encode()) == whole


def parsers():
    children = psutil.Process(os.getpid()).children()
    return [child for child in children if child.is_running() and _is_parser(child)]


def _is_parser(process):
    return process.status() != psutil.STATUS_ZOMBIE and "parser_process" in str(process.cmdline())


async def sent(caller, scheduler, path, body):
    call = asyncio.create_task(caller.post(path, body))
    start = await scheduler.accept()
    scheduler.end(start)
    await call
    return start.request


async def test_a_big_body_is_served_or_refused_like_a_small_one(scheduler):
    async with gateway(scheduler.address) as caller:
        await sent(caller, scheduler, CHAT, {"messages": [HI[0] | {"content": "word " * 2**16}]})
        assert not parsers()

        body = {"prompt": [7] * 50_000, "metadata": MANY, "priority": 3}
        request = await sent(caller, scheduler, TEXT, body)
        assert (list(request.prompt_token_ids), request.priority) == (body["prompt"], 3)
        assert len(parsers()) == 1
        request = await sent(caller, scheduler, CHAT, {"messages": HI * 10_000})
        assert len(request.messages) == 10_000
        body = {"model": "served", "messages": HI, "tools": MANY * 2}
        request = await sent(caller, scheduler, CHAT, body | {"tenant": "t"})
        assert (json.loads(request.passthrough.body), request.tenant) == (body, "t")

        for path, body, message in [
            (TEXT, {"prompt": "a", "n": 0, "metadata": MANY}, "n must be a whole number"),
            (TEXT, {"prompt": "a", "tools": MANY}, "tools is not supported"),
            (TEXT, {"prompt": "a", "stop": ["a"] * 20_000}, "stop has 20,000 strings"),
            (CHAT, {"messages": HI * 65_537}, "messages has 65,537 entries"),
            (TEXT, b'{"prompt": [' + b"1," * 50_000 + b"]}", "the body is not JSON"),
        ]:
            got = await caller.post(path, body)
            assert (got.status, got.error["message"][: len(message)]) == (400, message)
    assert not parsers()


@pytest.mark.slow
async def test_30_mb_are_served_if_ignored_and_refused_if_they_would_fill_the_memory(scheduler):
    scheduler.offer_text("own", "digest", Tokenizer())
    lists = b"[" + b"[]," * 10_000_000 + b"[]]"
    async with gateway(scheduler.address) as caller:
        got = await caller.post(TEXT, b'{"model": "served", "prompt": "a", "tools": %b}' % lists)
        assert (got.status, got.error["code"]) == (413, "request_too_large")
        for parser in parsers():  # its death costs a later request nothing
            parser.kill()
        await until(lambda: not parsers())
        request = await sent(caller, scheduler, TEXT, b'{"prompt": "a", "metadata": %b}' % lists)
        assert request.packed_prompt == b"a\0\0\0"
