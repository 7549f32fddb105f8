import asyncio

import grpc
import pytest

from baton.client import BatonError
from tests.support.collector import Collector
from tests.support.fakes import mock_servers as mock
from tests.support.fakes.mock_servers import EOS, reference
from tests.support.rigs.adapter_rig import engines, read_tokens
from tests.support.rigs.gateway_rig import CHAT, HI, TEXT, gateway
from tests.support.rigs.server_rig import until

KINDS = [mock.Vllm, mock.Sglang, mock.IncrementalSglang, mock.Llama]


@pytest.mark.parametrize("kind", KINDS)
async def test_an_urgent_request_cuts_in_and_the_victim_goes_on_where_it_stopped(cluster, kind):
    server = await cluster.add(kind(), max_sequences=1)
    server.hold(b"slow", after=4)
    victim = cluster.client.generate("slow", priority=10, max_tokens=12)
    await read_tokens(victim, 4)

    urgent = await cluster.client.generate("now", priority=0, max_tokens=5).result()
    server.let_go()
    answer = await victim.result()

    assert urgent.token_ids == reference(b"now", 5)
    assert answer.text == bytes(reference(b"slow", 12)).decode()
    assert (answer.finish_reason, answer.usage.preemptions) == ("length", 1)
    resumed = server.calls[-1].body
    assert resumed.get("prompt", resumed.get("input_ids")) == [*b"slow", *answer.token_ids[:4]]


@pytest.mark.parametrize("kind", [mock.Vllm, mock.Sglang, mock.Llama])
async def test_an_answer_ends_at_a_stop_token_a_stop_string_or_a_cancel(cluster, kind):
    server = await cluster.add(kind())
    server.script = [*b"one two", EOS, *b"three" * 20]
    generate = cluster.client.generate

    natural = await generate("go").result()
    by_id = await generate("go", stop_token_ids=[ord("t")]).result()
    by_text = await generate("go", stop=" tw").result()
    past_eos = await generate("go", ignore_eos=True, max_tokens=10).result()
    server.hold(b"go", after=1)
    await read_tokens(cancelled := generate("go"), 1)
    cancelled.cancel()

    assert (natural.token_ids, natural.finish_reason) == ([*b"one two", EOS], "stop")
    assert (by_id.token_ids, by_id.finish_reason) == ([*b"one t"], "stop")
    assert by_text.text == "one"
    assert (past_eos.text, past_eos.finish_reason) == ("one twoth", "length")
    await until(lambda: not server.writing)


@pytest.mark.parametrize("kind", KINDS[:3])
@pytest.mark.parametrize("count", [0, 2])
async def test_each_token_has_its_logprobs(cluster, kind, count):
    await cluster.add(kind())
    answer = await cluster.client.generate("go", max_tokens=5, logprobs=count).result()
    assert [entry.chosen[:2] for entry in answer.logprobs] == [(t, -0.5) for t in answer.token_ids]
    assert [[each[:2] for each in entry.top] for entry in answer.logprobs] == [
        mock.likeliest(token)[:count] for token in reference(b"go", 5)
    ]


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        (mock.Vllm, {"top_k": -1, "seed": 2**63 - 1, "repetition_penalty": 1.5, "max_tokens": 2}),
        (mock.Sglang, {"top_k": -1, "sampling_seed": -1, "repetition_penalty": 1.5}),
        (mock.Llama, {"top_k": 0, "seed": 2**32 - 2, "repeat_penalty": 1.5, "repeat_last_n": 4}),
    ],
)
async def test_sampling_is_spelled_as_the_server_wants_it(cluster, kind, expected):
    server = await cluster.add(kind())
    alike = {"temperature": 0.5, "top_p": 0.75, "presence_penalty": 1, "frequency_penalty": -1}
    await cluster.client.generate(
        "go", max_tokens=2, seed=-1, repetition_penalty=1.5, **alike
    ).result()
    (body,) = (call.body for call in server.calls)
    assert body.get("sampling_params", body).items() >= (alike | expected).items()


async def test_tokens_that_llama_server_skips_inside_a_character_are_restored(cluster):
    server = await cluster.add(mock.Llama())
    server.script = [*"a🦜é你".encode() * 4]
    whole = await cluster.client.generate("go", max_tokens=10).result()
    cut = await cluster.client.generate("go", max_tokens=3).result()
    assert (whole.token_ids, whole.text) == (server.script[:10], "a🦜é你")
    assert (cut.token_ids, cut.finish_reason) == (server.script[:3], "length")


async def test_a_lower_limit_of_the_servers_own_does_not_end_the_answer(cluster):
    server = await cluster.add(mock.Vllm())
    server.most_tokens = 4
    answer = await cluster.client.generate("go", max_tokens=10).result()
    assert answer.token_ids == reference(b"go", 10)
    assert [call.body["max_tokens"] for call in server.calls] == [10, 6, 2]


async def test_a_refusal_names_its_subject_and_does_not_quote_the_server(cluster, caplog):
    caplog.set_level("DEBUG", "baton")
    server = await cluster.add(mock.Sglang())
    words = "repetition_penalty must be in (0, 2], in the request for my secret"
    in_stream = mock.streams(server, {"error": {"message": words, "code": 400}})
    aborted = {"type": "abort", "status_code": 400, "message": words}
    as_abort = mock.streams(server, {"meta_info": {"finish_reason": aborted}})
    server.failures = [mock.error(400, words), in_stream, as_abort]
    while server.failures:
        with pytest.raises(BatonError, match=r"HTTP 400, about repetition_penalty$") as caught:
            await cluster.client.generate("my secret").result()
        assert caught.value.code is grpc.StatusCode.INVALID_ARGUMENT
    assert len(server.calls) == 3
    assert "secret" not in caplog.text


async def test_many_answers_at_once_are_each_right(cluster):
    await cluster.add(mock.Vllm(), max_sequences=8, kv_tokens=256)
    prompts = [f"prompt {n}" for n in range(24)]
    streams = [
        cluster.client.generate(prompt, max_tokens=40, priority=-n % 3)
        for n, prompt in enumerate(prompts)
    ]
    answers = await asyncio.gather(*(stream.result() for stream in streams))
    assert [a.token_ids for a in answers] == [reference(p.encode(), 40) for p in prompts]


async def test_an_attempt_has_a_span_that_is_the_parent_of_the_servers(monkeypatch):
    with Collector() as collector:
        for name, value in collector.env.items():
            monkeypatch.setenv(name, value)
        async with engines() as cluster:
            server = await cluster.add(mock.Vllm())
            answer = await cluster.client.generate("go", max_tokens=3).result()
            spans = collector.spans[answer.trace_id]
            (span,) = await until(lambda: [s for s in spans if s.name == "worker.attempt"])
    assert span.resource["service.name"] == "baton-engine"
    assert (span.attributes["baton.outcome"], span.attributes["baton.sampled_tokens"]) == (
        "finished",
        3,
    )
    assert server.calls[0].headers["traceparent"] == f"00-{answer.trace_id}-{span.span_id}-01"


@pytest.mark.parametrize("flags", ["01", "00", None])
async def test_with_tracing_off_the_server_gets_the_callers_context_as_it_was(flags):
    traceparent = flags and f"00-{'a' * 32}-{'b' * 16}-{flags}"
    headers = {"traceparent": traceparent, "tracestate": "a=1,b=2"} if flags else {}
    async with engines() as cluster, gateway(f"127.0.0.1:{cluster.rig.port}") as caller:
        server = await cluster.add(mock.Vllm())
        body = {"model": mock.MODEL, "prompt": "go", "max_tokens": 2}
        await caller.post(TEXT, body, headers)
        await caller.post(CHAT, body | {"messages": HI, "tools": [{}], "prompt": None}, headers)
    for name in ("traceparent", "tracestate"):
        assert [call.headers.get(name) for call in server.calls] == [headers.get(name)] * 2


@pytest.mark.parametrize("kind", [mock.Vllm, mock.Sglang, mock.Llama])
async def test_an_answer_that_is_cut_inside_a_character_ends_with_a_replacement(cluster, kind):
    server = await cluster.add(kind())
    server.script = [*"a🦜".encode() * 4]
    assert (await cluster.client.generate("go", max_tokens=3).result()).text == "a\ufffd"


async def test_an_end_that_llama_server_never_streams_is_asked_for_again(cluster, monkeypatch):
    server = await cluster.add(mock.Llama())
    sequence = [*b"goa\xf0\x9f", EOS]
    monkeypatch.setattr(mock, "next_token", lambda token_ids: sequence[len(token_ids)])
    answer = await cluster.client.generate("go").result()
    assert (answer.token_ids, answer.text) == (sequence[2:], "a\ufffd")
    assert (answer.finish_reason, len(server.calls)) == ("stop", 2)


@pytest.mark.parametrize("draft_tokens", [0, 16])
async def test_sglang_serves_an_answer_with_no_limit_and_its_latest_resume(cluster, draft_tokens):
    server = mock.Sglang()
    server.draft_tokens = draft_tokens
    await cluster.add(server, max_sequences=1)
    prompt = b"x" * (server.max_input_tokens - 3)
    server.hold(prompt, after=3)
    victim = cluster.client.generate(list(prompt), priority=10)
    await read_tokens(victim, 3)
    await cluster.client.generate("now", priority=0, max_tokens=1).result()
    server.let_go()
    assert (await victim.result()).token_ids == reference(prompt, 4)
    assert len(server.calls[-1].body["input_ids"]) == server.max_input_tokens


@pytest.mark.parametrize(("kind", "field"), [(mock.Vllm, "seed"), (mock.Sglang, "sampling_seed")])
async def test_only_a_callers_own_seed_is_sent(cluster, kind, field):
    server = await cluster.add(kind())
    for seed in (None, 0, 7):
        await cluster.client.generate("go", max_tokens=1, temperature=1, seed=seed).result()
    bodies = [call.body.get("sampling_params", call.body) for call in server.calls]
    assert [body.get(field) for body in bodies] == [None, 0, 7]


@pytest.mark.parametrize(
    ("kind", "bias"),
    [(mock.Vllm, {"7": -2.5}), (mock.Sglang, {"7": -2.5}), (mock.Llama, [[7, -2.5]])],
)
async def test_min_p_and_logit_bias_go_with_the_tokens(cluster, kind, bias):
    server = await cluster.add(kind())
    await cluster.client.generate("go", max_tokens=1, min_p=0.25, logit_bias={7: -2.5}).result()
    (body,) = (call.body.get("sampling_params", call.body) for call in server.calls)
    assert (body["min_p"], body["logit_bias"]) == (0.25, bias)
