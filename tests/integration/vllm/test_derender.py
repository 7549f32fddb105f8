"""A stream that vLLM's own parser reads is the same wherever it is resumed."""

import json

import pytest

from baton.adapter import EngineSettings
from baton.adapter.http.client import ServerClient
from baton.adapter.http.sse import EventReader
from baton.adapter.rendering.replies import StreamWriter
from baton.adapter.rendering.routes import RenderedChat, Step
from tests.support.rigs.vllm_cluster import chat
from tests.support.tool_caller import script
from tests.support.tool_caller.interruptions import CALLS

pytestmark = [pytest.mark.integration, pytest.mark.xdist_group("vllm"), pytest.mark.timeout(900)]


@pytest.fixture
async def render(server):
    client = ServerClient(EngineSettings(url=server.url))
    yield lambda **fields: RenderedChat.render(client, chat(stream=True, **fields))
    await client.close()


def read(data):
    """What a client makes of the events."""
    choices = [choice for event in EventReader().feed(data) for choice in event["choices"]]
    deltas = [choice["delta"] for choice in choices]
    calls = {}
    for call in (call for delta in deltas for call in delta.get("tool_calls", ())):
        fields = call["function"] | {"id": call.get("id", "")}
        earlier = calls.setdefault(call["index"], dict.fromkeys(("id", "name", "arguments"), ""))
        earlier |= {name: earlier[name] + text for name, text in fields.items()}
    texts = {
        name: "".join(d.get(name) or "" for d in deltas)
        for name in ("role", "reasoning", "content")
    }
    return texts | {
        "calls": calls,
        "ends": [c["finish_reason"] for c in choices if c["finish_reason"]],
    }


async def test_it_is_the_same_wherever_it_is_cut(render, server):
    rendered = await render(tools=script.TOOLS)
    steps = [step async for step in rendered.generate([], {}, parsed=True)]
    writer = StreamWriter(rendered, "name", [])
    pieces = [await writer.write(step) for step in steps]
    whole = read(b"".join(piece.data for piece in pieces))
    direct = read(server.fetch("/v1/chat/completions", rendered.body))
    for index, call in whole["calls"].items():
        direct["calls"][index]["id"] = call["id"]
    assert whole == direct
    calls = [(call["name"], json.loads(call["arguments"])) for call in whole["calls"].values()]
    assert calls == script.calls("Paris")

    answer = [token_id for piece in pieces for token_id in piece.token_ids]
    end = {name: steps[-1].choice[name] for name in ("index", "finish_reason")}
    middle = set(CALLS.inside[5:-5]) - set(CALLS.inside[::20])  # of one long string
    for cut in (cut for cut in range(1, len(pieces)) if cut not in middle):
        earlier = [token_id for piece in pieces[:cut] for token_id in piece.token_ids]
        rest = Step(answer[len(earlier) :], end, steps[-1].usage)
        resumed = await StreamWriter(rendered, "name", earlier).write(rest)
        assert read(b"".join(piece.data for piece in pieces[:cut]) + resumed.data) == whole, cut


async def test_an_answer_that_is_resumed_after_its_end_is_known_to_have_ended(render):
    rendered = await render(tools=script.TOOLS)
    answer = [each async for step in rendered.generate([], {}) for each in step.token_ids]
    assert await rendered.has_ended(answer)
    assert not await rendered.has_ended(answer[:-1])
    assert not await (await render(ignore_eos=True)).has_ended(answer)
    assert await (await render(max_tokens=5)).has_ended(answer[:5])
    assert await (await render(stop_token_ids=[answer[4]])).has_ended(answer[:5])
