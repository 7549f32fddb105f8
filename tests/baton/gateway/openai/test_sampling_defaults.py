"""A checkpoint's sampling defaults, from a worker's Hello to the orders that it gets."""

import pytest

from baton.v1.common_pb2 import SamplingDefaults
from tests.support.fakes.echo_worker import hello
from tests.support.rigs.gateway_rig import TEXT, gateway
from tests.support.rigs.server_rig import ask, serving, until


@pytest.mark.parametrize("penalties", [True, False])
async def test_defaults_fill_only_what_an_http_request_leaves_unset(penalties):
    greeting = hello()
    greeting.abilities.penalties = penalties
    defaults = SamplingDefaults(temperature=0.5, top_k=1, top_p=0.75, repetition_penalty=1.5)
    greeting.model.sampling_defaults.CopyFrom(defaults)
    async with serving() as rig, gateway(f"127.0.0.1:{rig.port}") as caller:
        await caller.post(TEXT, {})  # so the gateway has just seen that there is no model
        worker = rig.attach(greeting)
        await until(lambda: worker.welcome)
        neutral = {"temperature": 0, "top_k": -1, "top_p": 1, "repetition_penalty": 1}
        for fields in ({}, {"temperature": None, "top_k": 5}, neutral):
            got = await caller.post(TEXT, {"prompt": "hi", "max_tokens": 1} | fields)
            assert got.status == 200
        await rig.many().run(ask("hi", max_tokens=1))
    sent = [place.sampling for place in worker.places]
    penalty = 1.5 if penalties else 1
    assert [(s.temperature, s.top_k, s.top_p, s.repetition_penalty or 1) for s in sent] == [
        (0.5, 1, 0.75, penalty),
        (0.5, 5, 0.75, penalty),
        (0, 0, 1, 1),
        (0, 0, 1, 1),
    ]
