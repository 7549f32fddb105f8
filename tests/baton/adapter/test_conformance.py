import asyncio

import pytest

from baton.adapter import EngineSettings
from baton.adapter.serving import run_adapter
from baton.conformance import ConformanceSettings, Outcome, check
from baton.worker.shutdown import Shutdown
from tests.support.fakes import mock_servers as mock
from tests.support.fakes.kv_events import CachingVllm, EngineCache, Publisher
from tests.support.rigs.adapter_rig import load_bytes


class InProcess:
    def __init__(self, **flags):
        self._flags = flags

    @property
    def status(self):
        return int(self._task.exception() is not None) if self._task.done() else None

    async def start(self, scheduler):
        self._shutdown = Shutdown(30)
        settings = EngineSettings(scheduler=scheduler, health_timeout_s=60, **self._flags)
        self._task = asyncio.create_task(run_adapter(settings, load_bytes, self._shutdown))

    def terminate(self):
        self._shutdown.connections[0].leave()

    async def stop(self):
        self._task.cancel()
        await asyncio.gather(self._task, return_exceptions=True)


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        (mock.Vllm, {"role": "prefill"}),
        (mock.Llama, {}),
        (mock.OpenAi, {"context_tokens": 1024, "max_sequences": 4}),
    ],
)
async def test_the_adapter_conforms(kind, flags):
    async with kind() as server:
        launcher = InProcess(url=server.url, **flags)
        verdict = await check(ConformanceSettings(port=0, patience_s=60), launcher)
    assert [(each.rule, each.message) for each in verdict.having(Outcome.FAILED)] == []
    assert verdict.conforms


async def test_the_adapter_names_cached_blocks_as_the_checker_does():
    async with Publisher(replay_steps=10) as events, CachingVllm(EngineCache(), events) as server:
        rules = ("whole-request", "cache-news")
        settings = ConformanceSettings(port=0, patience_s=60, rule=rules)
        *_, news = (await check(settings, InProcess(url=server.url))).results
    assert (news.outcome, news.message) == (Outcome.PASSED, "")
