import json

import pytest

from baton.client import BatonError, Passthrough
from baton.errors import StartupError
from tests.support.fakes import mock_servers as mock
from tests.support.fakes.mock_servers import reference
from tests.support.rigs.adapter_rig import chat

LIMITS = {"context_tokens": 1024, "max_sequences": 1}


def embed(text):
    return Passthrough("/v1/embeddings", json.dumps({"input": text}).encode())


def embedder(kind, writes=False):
    server = kind()
    server.writes, server.embeds = writes, True
    return server


@pytest.mark.parametrize("kind", [mock.Vllm, mock.Sglang, mock.Llama, mock.OpenAi])
async def test_a_server_that_writes_no_tokens_joins_and_is_probed_with_an_embedding(cluster, kind):
    server = await cluster.add(embedder(kind), **LIMITS)
    server.failures = [mock.error(500)]

    answer = await cluster.client.generate(passthrough=embed("hello")).result()

    assert json.loads(answer.reply.data)["data"][0]["embedding"] == reference(b"hello", 4)
    assert (answer.usage.prompt_tokens, answer.usage.output_tokens) == (5, 0)
    with pytest.raises(BatonError):
        await cluster.client.generate(passthrough=chat()).result()
    assert [call.path for call in server.calls] == ["/v1/embeddings"] * 2


async def test_a_server_may_do_both(cluster):
    await cluster.add(embedder(mock.Llama, writes=True))
    assert (await cluster.client.generate(passthrough=embed("a")).result()).reply.status == 200
    assert (await cluster.client.generate("a", max_tokens=1).result()).token_ids


async def test_a_server_that_does_neither_is_refused(cluster):
    server = await cluster.start(mock.Vllm())
    server.writes = False
    with pytest.raises(StartupError, match="refuses to write or embed"):
        await cluster.adapt(server.url)
