import pytest

from baton.v1.scheduler_pb2 import ModelOffer
from tests.support.fakes.scripted_scheduler import ScriptedScheduler
from tests.support.rigs.gateway_rig import gateway


@pytest.fixture
async def scheduler():
    """It offers `own`, as Baton's workers serve a model, and `served`, as an engine does."""
    scheduler = ScriptedScheduler()
    usual = {"context_tokens": 8192, "tokens": True, "text": True, "chat": True}
    scheduler.offers = [
        ModelOffer(name="own", ready=True, logprobs=True, penalties=True, **usual),
        ModelOffer(name="served", aliases=["alias"], adapters=["lora"], passthrough=True, **usual),
        ModelOffer(name="bare", context_tokens=8192, tokens=True),
        ModelOffer(name="opaque", context_tokens=8192, passthrough=True),
    ]
    await scheduler.start()
    yield scheduler
    await scheduler.stop()


@pytest.fixture
async def caller(scheduler):
    async with gateway(scheduler.address) as caller:
        yield caller
