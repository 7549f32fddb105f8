"""Bad requests get a status that names the field, and go no further."""

import asyncio
import re
from math import inf, nan
from pathlib import Path

import grpc
import pytest
from grpc import StatusCode
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.v1 import scheduler_pb2 as pb
from scheduler_svc.server import limits
from scheduler_svc.server.errors import Refusal
from scheduler_svc.server.rpc import validation
from tests.support.fakes.echo_worker import BYTES
from tests.support.rigs.server_rig import ask, serving

USER = {"role": "user", "content": "hi"}


def bad_requests():
    spans = [{"start": 0, "length": 2}, {"start": 1, "length": 1}]
    return [
        (ask(), "exactly one of prompt"),
        (ask("a", prompt_token_ids=[1]), "exactly one of prompt"),
        (ask("a", messages=[USER]), "exactly one of prompt"),
        (ask([1, -1]), "prompt_token_ids has -1"),
        (ask([1, 257]), "prompt_token_ids has 257, .* below 257"),
        (ask("a" * 2**21), r"prompt \(2097152 tokens\).*context, which is 2097152"),
        (ask("a", max_tokens=2**21), r"max_tokens \(2097152\).*context"),
        (ask("a", max_tokens=0), "sampling.max_tokens must be from 1"),
        (ask("a", temperature=nan), "sampling.temperature must be from 0 to 1,000,000, not nan"),
        (ask("a", temperature=-1), "sampling.temperature"),
        (ask("a", top_k=-1), "sampling.top_k"),
        (ask("a", top_p=0), "sampling.top_p must be above 0 and at most 1"),
        (ask("a", top_p=nan), "sampling.top_p"),
        (ask("a", ttft_slo_ms=inf), "ttft_slo_ms"),
        (ask("a", tpot_slo_ms=-1), "tpot_slo_ms"),
        (ask("a", stop=["x", ""]), r"sampling.stop\[1\] must not be empty"),
        (ask("a", stop=["x"] * 65), "sampling.stop has 65 strings, and the limit is 64"),
        (ask("a", stop=["x" * 1025]), r"sampling.stop\[0\] has 1,025 characters"),
        (ask("a", stop_token_ids=[300]), "sampling.stop_token_ids has 300"),
        (ask("a", stop_token_ids=[1] * 1025), "sampling.stop_token_ids has 1,025 tokens"),
        (ask("a", request_id="x" * 257), "request_id has 257 characters, and the limit is 256"),
        (ask("a", session_id="x" * 257), "session_id has 257 characters, and the limit is 256"),
        (ask("a", batch_id="a\nb"), "batch_id must have printable"),
        (ask("a", request_id="a\nb"), "request_id must have printable"),
        (ask("a", tenant="\x1b[2J"), "tenant must have printable"),
        (ask("a", model="echo\0"), "model must have printable"),
        (ask(messages=[{"content": "hi"}]), "messages.role must not be empty"),
        (ask(messages=[{"role": "oracle", "content": "é" * 9000}]), "chat template: no oracles"),
        (ask("ab", encoder_spans=spans[:1]), "encoder_spans need prompt_token_ids"),
        (ask(b"abc", encoder_spans=spans), r"encoder_spans\[1\].start must be from 2 to 2"),
        (ask(b"a", encoder_spans=spans[:1]), r"encoder_spans\[0\].length must be from 1 to 1"),
        (ask(b"abc", encoder_spans=spans[:1]), "encoder_spans has a span of 2 .* is 0"),
        (ask("a", max_tokens=1, resume={"token_ids": [1, 2]}), "resume.token_ids has 2 tokens"),
        (ask("a", resume={"token_ids": [257]}), "resume.token_ids has 257"),
        (ask("a", resume={"token_ids": [256, 1]}), "resume.token_ids goes on after"),
        (ask("a", resume={"token_ids": [97], "text_bytes": 2}), "text_bytes must be from 0 to 1"),
        (ask("a", resume={"token_ids": [195, 169], "text_bytes": 1}), "inside a character"),
        (ask("a", resume={"text_bytes": -1}), "resume.text_bytes"),
    ]


async def test_bad_requests_are_refused_by_name_and_nobody_else_notices():
    async with serving() as rig:
        worker = await rig.worker(steps=1)
        many = rig.many()
        bystander = await many.open(ask("ok", max_tokens=4), tokens=1)
        for request, complaint in bad_requests():
            answer = await many.run(request)
            assert answer.code is StatusCode.INVALID_ARGUMENT, complaint
            assert re.search(complaint, answer.ended.message)
            assert (answer.accepted, len(answer.ended.trace_id)) == (None, 32)
            with pytest.raises(grpc.aio.AioRpcError) as error:
                await rig.stub.Generate(request).read()
            assert (error.value.code(), error.value.details()) == (
                answer.code,
                answer.ended.message,
            )
        assert "timeout_ms" in (await many.run(ask("a"), timeout_ms=nan)).ended.message
        worker.allow()
        assert (await many.result(bystander)).text == "okok"
    assert len(worker.places) == 1


async def test_a_model_without_a_tokenizer_or_template_says_so():
    async with serving() as rig:
        await rig.worker("a", model="ids", tokenizer=None)
        await rig.worker("b", model="base", tokenizer=type(BYTES)(special_tokens={"a": "b"}))
        many = rig.many()
        for request, complaint in [
            (ask("a", model="ids"), "prompt needs a tokenizer"),
            (ask([1], model="ids", stop=["x"]), "sampling.stop needs a tokenizer"),
            (ask(messages=[USER], model="base"), "chat template: the model has none"),
        ]:
            answer = await many.run(request)
            assert answer.code is StatusCode.INVALID_ARGUMENT
            assert complaint in answer.ended.message
        answer = await many.run(ask([97], model="ids", max_tokens=2))
    assert (answer.token_ids, answer.text) == ([97, 97], "")


async def test_bytes_that_are_no_message_get_invalid_argument():
    not_utf8 = b"\x0a\x02\xff\xff"
    async with serving() as rig:
        channel, path = rig.channel(), "/baton.v1.SchedulerService/"
        calls = [
            channel.unary_stream(path + "Generate")(not_utf8),
            channel.unary_unary(path + "Cancel")(not_utf8),
            channel.stream_stream(path + "GenerateMany")(),
        ]
        await calls[-1].write(not_utf8)
        assert [await call.code() for call in calls] == [StatusCode.INVALID_ARGUMENT] * 3


def some(**fields):
    return st.fixed_dictionaries({}, optional=fields)


int32 = st.integers(-2, 260) | st.integers(-(2**31), 2**31 - 1)
real = st.floats(0, 1) | st.floats()
words = st.text("ab", max_size=3) | st.text(max_size=4)
tokens = st.lists(st.integers(0, 256), max_size=5) | st.lists(int32, max_size=3)
prompts = st.one_of(
    st.fixed_dictionaries({"prompt": words}),
    st.fixed_dictionaries({"prompt_token_ids": tokens}),
    st.fixed_dictionaries({"messages": st.lists(some(role=words, content=words), max_size=2)}),
)
extras = some(
    request_id=words,
    tenant=words,
    priority=int32,
    ttft_slo_ms=real,
    tpot_slo_ms=real,
    sampling=some(
        temperature=real,
        top_k=int32,
        top_p=real,
        seed=st.integers(-(2**63), 2**63 - 1),
        stop=st.lists(words, max_size=2),
        stop_token_ids=tokens,
    ),
    encoder_spans=st.lists(some(start=int32, length=int32), max_size=1),
    resume=some(token_ids=tokens, text_bytes=st.integers(-1, 3)),
)
requests = st.builds(lambda prompt, more: pb.GenerateRequest(**prompt, **more), prompts, extras)


@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(requests)
def test_parsing_gives_sound_values_or_a_refusal(request):
    try:
        parsed, prompt = validation.parse(request)
    except Refusal as refused:
        assert refused.status.code is StatusCode.INVALID_ARGUMENT
        assert refused.status.message.isprintable()
        return
    assert len(prompt) > 0
    assert 0 <= parsed.temperature < inf and 0 < parsed.top_p <= 1 and parsed.top_k >= 0
    assert 0 <= parsed.ttft_slo_ms < inf and 0 <= parsed.tpot_slo_ms < inf
    assert (parsed.request_id + parsed.tenant).isprintable() and all(parsed.stop)
    assert all(0 <= at < at + length <= len(prompt) for at, length, _ in parsed.encoder_spans)


async def test_any_request_is_answered_or_refused_and_workers_see_only_sound_ones():
    drawn = []

    @settings(derandomize=True, deadline=None, max_examples=150, database=None)
    @given(requests)
    def draw(request):
        request.sampling.max_tokens = 6
        drawn.append(request)

    await asyncio.to_thread(draw)
    async with serving() as rig:
        worker = await rig.worker(encoder_tokens=64)
        many = rig.many()
        codes = {(await many.run(request)).code for request in drawn}
        await rig.idle()
    assert codes == {StatusCode.OK, StatusCode.INVALID_ARGUMENT}
    for place in worker.places:
        assert all(0 <= token < 257 for token in (*place.token_ids, *place.sampling.stop_token_ids))
        assert 0 < place.prompt_tokens <= len(place.token_ids) < place.prompt_tokens + 6


def test_the_docs_list_every_limit_with_its_value():
    page = (Path(__file__).parents[4] / "docs/limits.md").read_text()
    listed = {name: value for value, name in re.findall(r"\| ([\d,]+) \| `([A-Z_]+)` \|", page)}
    assert listed == {name: f"{value:,}" for name, value in vars(limits).items() if name.isupper()}
