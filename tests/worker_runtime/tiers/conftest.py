import pytest

from tests.support.fakes.worker_script import ScriptedScheduler


@pytest.fixture
async def scheduler():
    async with ScriptedScheduler() as scripted:
        yield scripted
