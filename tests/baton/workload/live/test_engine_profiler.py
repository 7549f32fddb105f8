import asyncio
import json

import pytest

from baton.costs import StepShape
from baton.profile import load_profile
from tests.support.cluster import run_baton
from tests.support.fakes import mock_servers as mock
from tests.support.rigs.adapter_rig import engines

pytestmark = pytest.mark.slow


async def profile(cluster, *flags):
    address = f"127.0.0.1:{cluster.rig.port}"
    return await asyncio.to_thread(run_baton, "profile", "--scheduler", address, *flags)


async def test_an_engines_step_times_are_recovered_from_its_answers(tmp_path):
    server, path = mock.Vllm(), tmp_path / "fitted.json"
    server.step_s = lambda prompt_tokens: (25 * server.writing + 4 * prompt_tokens) / 1000
    async with engines() as cluster:
        await cluster.add(server, max_sequences=2, context_tokens=150)
        done = await profile(cluster, "--output", path, "--json")
    assert json.loads(done.stdout)["workers"] == ["engine"], done.stderr
    costs = load_profile(path).costs
    expected = {StepShape(1, 50): 25, StepShape(2, 100): 50, StepShape().with_chunk(0, 75): 325}
    for shape, ms in expected.items():
        assert ms / 2 < costs.step_ms(shape) < 3 * ms  # wide, for a busy machine


async def test_an_engine_that_takes_no_tokens_is_refused_with_the_cause(tmp_path):
    async with engines() as cluster:
        await cluster.add(mock.Vllm(), tokenizer="none")
        done = await profile(cluster, "--output", tmp_path / "fitted.json")
    assert done.returncode == 1 and "--tokenizer" in done.stderr
