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
def current(scheduler):
    """That scheduler is release 0.1.0. This one takes a Chat, and knows what each model can do."""
    usual = {"context_tokens": 8192, "tokens": True, "text": True, "chat": True, "parses": True}
    usual |= {"logprobs": True, "logit_filters": True}
    engine = usual | {"passthrough": True, "adapters": ["lora"]}
    scheduler.offers = [
        ModelOffer(name="own", ready=True, tools=True, grammar=True, **usual),
        ModelOffer(name="toolless", grammar=True, **usual),
        ModelOffer(name="engine", tools=True, **engine | {"adapters": []}),
        ModelOffer(name="renders", renders=True, **engine),
        ModelOffer(name="embedder", context_tokens=512, embeddings=True, parses=True),
    ]
    return scheduler


@pytest.fixture
async def caller(scheduler):
    async with gateway(scheduler.address) as caller:
        yield caller
