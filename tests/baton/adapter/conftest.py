import pytest

from baton.adapter import capacity, health, serving
from baton.adapter.attempts import runner
from tests.support.rigs.adapter_rig import engines


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(capacity, "POLL_S", 0.02)
    monkeypatch.setattr(health, "POLL_S", 0.05)
    monkeypatch.setattr(runner, "RETRY_DELAY_S", 0.01)
    monkeypatch.setattr(serving, "RETRY_S", 0.02)


@pytest.fixture
async def cluster():
    async with engines() as running:
        yield running
