import pytest

from tests.support.rigs.batch_rig import shorten_waits
from tests.support.rigs.gateway_rig import gateway
from tests.support.rigs.server_rig import serving


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    shorten_waits(monkeypatch)


@pytest.fixture
async def rig():
    async with serving() as rig:
        yield rig


@pytest.fixture
async def worker(rig):
    return await rig.worker(max_sequences=8)


@pytest.fixture
async def caller(rig, worker, database_url):
    async with gateway(f"127.0.0.1:{rig.port}", database=database_url) as caller:
        yield caller
