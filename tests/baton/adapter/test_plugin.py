"""The adapter's side of the pair, with faults that the real plug-in cannot be made to show."""

import asyncio

import pytest

from baton.adapter import plugin
from baton.net.pairing import CONTROL, SIGNATURE, TAG, Answer, Control
from tests.support.fakes import mock_servers as mock
from tests.support.rigs.adapter_rig import chat
from tests.support.rigs.server_rig import until


class WithPlugin(mock.Vllm):
    """It only notes what it is told. The test holds and lets go of its answers."""

    def __init__(self, error=None):
        super().__init__()
        self.error = error or {"message": Answer(max_sequences=1).to_message(), "code": 500}
        self.controls, self.lost_controls = [], 0

    async def complete(self, request, body):
        xargs = body.get("vllm_xargs", {})
        if CONTROL not in xargs or not self.error:
            return await super().complete(request, body)
        if self.lost_controls:
            self.lost_controls -= 1
            return await mock.error(503)(request, body)
        self.controls.append(Control.parse(xargs[CONTROL], xargs[SIGNATURE], None))
        return await mock.streams(self, {"error": self.error})(request, body)


async def test_an_eviction_is_sent_until_it_arrives_and_its_time_is_not_silence(
    cluster, monkeypatch
):
    monkeypatch.setattr(plugin, "RETRY_S", 0.01)
    server = await cluster.add(WithPlugin(), silence_timeout_s=1)
    await until(lambda: len(server.controls) == 2)
    server.hold(b"low", after=2)
    request = chat("low", stream=True, vllm_xargs={"theirs": 1})
    victim = cluster.client.generate(passthrough=request, priority=10)
    await victim.read()
    xargs = server.calls[0].body["vllm_xargs"]
    assert xargs["theirs"] == 1

    server.lost_controls = 2
    server.hold(b"urgent", after=0)
    urgent = cluster.client.generate(passthrough=chat("urgent"))
    await until(lambda: server.controls[-1].evicted == [xargs[TAG]])
    await asyncio.sleep(1.2)
    server.let_go()  # so the victim ends while it counts as evicted
    assert (await urgent.result()).reply.status == 200
    assert (await victim.result()).usage.output_tokens == 6
    assert len(server.calls) == 2


async def test_a_drain_resumes_what_is_evicted_and_waits_for_its_end(cluster):
    server = await cluster.add(WithPlugin())
    server.hold(b"low", after=2)
    server.hold(b"urgent", after=0)
    victim = cluster.client.generate(passthrough=chat("low", stream=True), priority=10)
    await victim.read()
    urgent = cluster.client.generate(passthrough=chat("urgent"))
    await until(lambda: server.controls[-1].evicted)
    cluster.shutdown.connections[0].leave()
    await cluster.rig.state(lambda model: model.workers[0].health == "draining", mock.MODEL)
    urgent.cancel()
    await until(lambda: not server.controls[-1].evicted)
    server.let_go()
    assert (await victim.result()).usage.output_tokens == 6
    await cluster.gone()


@pytest.mark.parametrize(
    ("error", "words"),
    [
        ({"message": Answer(refusal="it was not signed").to_message()}, "it was not signed"),
        ({"message": "vllm_xargs has an unknown key", "code": 400}, "HTTP 400"),
    ],
    ids=["refused", "older plug-in"],
)
async def test_a_plug_in_that_will_not_pair_is_logged_and_done_without(
    cluster, caplog, error, words
):
    server = await cluster.add(WithPlugin(error))
    assert "cannot pause requests" in caplog.text and words in caplog.text
    await cluster.client.generate(passthrough=chat()).result()
    assert "vllm_xargs" not in server.calls[0].body


@pytest.mark.parametrize("error", [None, {"code": 400}], ids=["none", "an older one"])
async def test_it_joins_anew_when_the_server_has_lost_its_plug_in(cluster, monkeypatch, error):
    monkeypatch.setattr(plugin, "RENEW_S", 0.05)
    server = await cluster.add(WithPlugin())
    assert (await cluster.joined()).max_sequences == 1
    server.error = error and error | {"message": "vllm_xargs has an unknown key"}
    await cluster.rig.state(lambda m: [w.max_sequences for w in m.workers] == [256], mock.MODEL)
