import json

import pytest

from baton.errors import StartupError
from tests.support.fakes import mock_servers as mock
from tests.support.fakes.mock_servers import reference
from tests.support.rigs.adapter_rig import chat, engines

FIELD = "kv_transfer_params"


@pytest.fixture
async def pair():
    async with engines(lending=False) as cluster:
        prefill = await cluster.add(mock.Vllm(), "prefill", role="prefill")
        decode = await cluster.add(mock.Vllm(), "decode", role="decode")
        yield cluster.client, prefill, decode
        await cluster.rig.state(lambda m: not any(w.kv_blocks_used for w in m.workers), mock.MODEL)


def assert_handed_off(prefill, decode):
    asked, continued = prefill.calls[-1].body, decode.calls[-1].body
    assert (asked["max_tokens"], asked["stream"]) == (1, False)
    assert asked[FIELD] == {"do_remote_decode": True, "do_remote_prefill": False}
    assert continued[FIELD] == prefill.extras(asked)[FIELD]


async def test_one_server_prefills_and_the_other_writes_the_whole_answer(pair):
    client, prefill, decode = pair
    answer = await client.generate("go", max_tokens=8).result()
    assert answer.token_ids == reference(b"go", 8)
    assert prefill.calls[0].body["prompt"] == decode.calls[0].body["prompt"] == [*b"go"]
    assert_handed_off(prefill, decode)


@pytest.mark.parametrize(
    "fields", [{}, {"stream": True, "stream_options": {"include_usage": True}}]
)
async def test_a_passthrough_is_handed_off_too(pair, fields):
    client, prefill, decode = pair
    request = chat(response_format={"type": "json_object"}, **fields)
    answer = await client.generate(passthrough=request).result()
    assert (answer.reply.status, answer.usage.output_tokens) == (200, 6)
    assert decode.calls[0].body.items() > json.loads(request.body).items()
    assert_handed_off(prefill, decode)


async def test_a_failed_pull_is_prefilled_again(pair):
    client, prefill, decode = pair
    decode.failures = [mock.streams(decode, {"error": {"code": 500}})]
    assert (await client.generate("go", max_tokens=8).result()).token_ids == reference(b"go", 8)
    assert len(prefill.calls) == 2
    assert_handed_off(prefill, decode)


async def test_a_whole_reply_whose_pull_fails_is_computed_where_it_is(pair):
    client, _, decode = pair
    decode.failures = [mock.error(500)]
    assert (await client.generate(passthrough=chat()).result()).reply.status == 200
    assert [FIELD in call.body for call in decode.calls] == [True, False]


async def test_several_sequences_share_no_ticket(pair):
    client, prefill, decode = pair
    await client.generate(passthrough=(request := chat(n=2))).result()
    assert (prefill.calls, decode.calls[0].raw) == ([], request.body)


async def test_a_refusal_comes_from_the_server_that_saw_the_clients_own_request(pair):
    client, prefill, decode = pair
    prefill.failures, decode.failures = [mock.error(400, "first")], [mock.error(400, "second")]
    reply = (await client.generate(passthrough=chat()).result()).reply
    assert reply.status == 400 and b"second" in reply.data


@pytest.mark.parametrize(
    ("kind", "cause"), [(mock.Vllm, "kv-transfer-config"), (mock.Llama, "vLLM")]
)
async def test_a_server_that_cannot_be_paired_is_refused(cluster, kind, cause):
    server = await cluster.start(kind())
    server.connector = False
    with pytest.raises(StartupError, match=cause):
        await cluster.adapt(server.url, role="prefill")
