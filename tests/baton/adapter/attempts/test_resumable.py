"""Faults of a server that renders. tests/integration/vllm has what it does when all is well."""

import json

import pytest
from aiohttp import web

from baton.client import BatonError
from baton.v1.common_pb2 import Passthrough
from tests.support.fakes import mock_servers as mock
from tests.support.rigs.adapter_rig import chat


class Rendering(mock.Vllm):
    """Its prompt is the last message, and it derenders only whole replies."""

    grammar = None
    abort_after = ()  # tokens, for each of the next calls

    def routes(self):
        return super().routes() | {
            "/v1/chat/completions/render": self.render,
            "/inference/v1/generate": self.generate,
            "/v1/chat/completions/derender": self.derender,
            "/v1/completions/derender": self.derender_completion,
        }

    async def render(self, request, body):
        sampling = {"max_tokens": body.get("max_tokens"), "structured_outputs": self.grammar}
        prompt = list(body["messages"][-1]["content"].encode())
        return web.json_response(
            {"token_ids": prompt, "sampling_params": sampling, "parse_context": {}}
        )

    async def generate(self, request, body):
        count = body["sampling_params"]["max_tokens"]
        written, *self.abort_after = self.abort_after or [count]
        ends = [{"finish_reason": "length" if written == count else "abort"}]
        tokens = mock.reference(body["token_ids"], written)
        choices = [{"token_ids": [token], "finish_reason": None} for token in tokens] + ends
        events = [{"choices": [choice]} for choice in choices] + [{"choices": [], "usage": {}}]
        return await mock.streams(self, *events)(request, body)

    async def derender(self, request, body):
        return web.json_response(body["generate_response"])

    async def derender_completion(self, request, body):
        return web.json_response({"choices": [{"text": "a"}, {"text": "a"}]})


def resumable(**fields):
    request = chat(**fields)
    return Passthrough(path=request.path, body=request.body, resumable=True)


async def test_an_answer_that_the_server_aborts_goes_on_from_its_tokens(cluster):
    server = await cluster.add(Rendering())
    server.abort_after = [2, 3]
    reply = (await cluster.client.generate(passthrough=resumable()).result()).reply
    whole = json.loads(reply.data)
    assert whole["choices"][0]["token_ids"] == mock.reference(b"hello", 6)
    assert whole["usage"] == {"prompt_tokens": 5, "completion_tokens": 6, "total_tokens": 11}
    assert [len(call.body["token_ids"]) for call in server.calls] == [5, 7, 10]


async def test_a_refusal_after_output_fails_the_request_and_is_no_second_reply(cluster):
    server = Rendering()
    server.derender = mock.error(400)
    await cluster.add(server)
    with pytest.raises(BatonError, match="derender with HTTP 400"):
        await cluster.client.generate(passthrough=resumable()).result()


async def test_a_server_that_holds_every_call_to_a_grammar_is_not_asked_to_resume(cluster):
    server = Rendering()
    server.grammar = {"structural_tag": "..."}
    await cluster.add(server)
    with pytest.raises(BatonError, match="no worker of this model takes"):
        await cluster.client.generate(passthrough=resumable()).result()
