import itertools
import json

import aiohttp
import grpc
import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from baton.adapter.attempts import runner
from baton.adapter.attempts.replies import ReplyReader, StreamReader
from baton.client import BatonError
from tests.support.fakes import mock_servers as mock
from tests.support.rigs.adapter_rig import chat

WORD = {"choices": [{"delta": {"content": "half"}}]}
ABORT = {"choices": [{"delta": {}, "finish_reason": "abort"}]}
USAGE = {"prompt_tokens": 9, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 7}}


def whole(finish_reason):
    async def reply(request, body):
        choice = {"message": {"content": "half"}, "finish_reason": finish_reason}
        return web.json_response({"choices": [choice]})

    return reply


def events_in(data):
    texts = [line[6:] for line in data.decode().splitlines() if line.startswith("data: ")]
    return [text if text == "[DONE]" else json.loads(text) for text in texts]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_request_that_the_server_aborts_before_output_runs_again(cluster, stream):
    server = await cluster.add(mock.Vllm())
    aborts = 2 * runner.MAX_FAILURES  # which are not the request's fault
    server.failures = [mock.streams(server, ABORT) if stream else whole("abort")] * aborts
    answer = await cluster.client.generate(passthrough=chat(stream=stream)).result()
    assert b"abort" not in answer.reply.data and b'"length"' in answer.reply.data
    assert len(server.calls) == aborts + 1


async def test_a_whole_reply_that_always_ends_in_an_error_fails(cluster):
    server = await cluster.add(mock.Vllm())
    server.failures = [whole("error")] * runner.MAX_FAILURES
    with pytest.raises(BatonError, match="ended the answer with an error"):
        await cluster.client.generate(passthrough=chat()).result()


@pytest.mark.parametrize("last", [{"error": {"code": 500}}, {"error": {"code": 400}}, ABORT])
async def test_an_error_after_output_is_relayed_and_fails_the_request(cluster, last):
    server = await cluster.add(mock.Vllm())
    server.failures = [mock.streams(server, WORD, last)]
    data = b""
    with pytest.raises(BatonError, match="after the answer had begun") as caught:
        async for piece in cluster.client.generate(passthrough=chat(stream=True)):
            data += piece.reply.data if piece.reply else b""
    assert events_in(data)[:2] == [WORD, last]
    assert (caught.value.code, len(server.calls)) == (grpc.StatusCode.INTERNAL, 1)


async def test_a_stream_that_is_closed_with_no_end_is_not_a_success(cluster):
    server = await cluster.add(mock.Vllm())

    async def one_word():
        yield WORD

    server.failures = [lambda request, _: server.stream(request, one_word(), done=False)]
    with pytest.raises(BatonError) as caught:
        await cluster.client.generate(passthrough=chat(stream=True)).result()
    assert caught.value.code is grpc.StatusCode.ABORTED


@pytest.mark.parametrize("kind", [mock.Vllm, mock.Sglang, mock.Llama])
@pytest.mark.parametrize("options", [{}, {"stream_options": {"include_usage": True}}])
async def test_a_stream_is_counted_and_looks_as_if_called_directly(cluster, kind, options):
    server = await cluster.add(kind())
    request = chat("long" * 50, stream=True, **options)
    answer = await cluster.client.generate(passthrough=request._replace(prompt_tokens=1)).result()
    async with aiohttp.request("POST", server.url + request.path, data=request.body) as direct:
        assert events_in(answer.reply.data) == events_in(await direct.read())
    assert (answer.usage.prompt_tokens, answer.usage.output_tokens) == (200, 6)


@given(st.sets(st.integers(0, 300)))
def test_a_stream_reads_the_same_wherever_it_is_cut(cuts):
    kept = (
        b': ping\r\n\r\ndata: {"choices": [{"text": "\xc3\xa9", "finish_reason": "stop"}]}\r\n\r\n'
    )
    usage = b"data: %s\n\n" % json.dumps({"choices": [], "usage": USAGE}).encode()
    stream, reader = kept + usage + b"data: [DONE]", StreamReader(False, hide_usage=True)
    edges = [0, *sorted(cuts), None]
    pieces = [reader.feed(stream[start:end]) for start, end in itertools.pairwise(edges)]
    assert b"".join(pieces) + reader.flush() == kept + b"data: [DONE]"
    assert (reader.prompt_tokens, reader.output_tokens, reader.cached_tokens) == (9, 2, 7)


def test_all_that_shows_the_cache_is_hidden_on_request():
    data = json.dumps({"usage": USAGE, "timings": {"cache_n": 7, "prompt_n": 2}}).encode()
    hidden = {"usage": USAGE | {"prompt_tokens_details": {"cached_tokens": 0}}}
    assert ReplyReader(False).read_whole(data) == data
    assert json.loads(ReplyReader(True).read_whole(data)) == hidden
    assert events_in(StreamReader(True, hide_usage=False).feed(b"data: %s\n\n" % data)) == [hidden]
