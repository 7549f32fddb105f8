"""What becomes of a line, for each way in which a scheduler or a server may end it."""

import asyncio
import json

import pytest
from grpc import StatusCode

from baton.gateway.batches.running import feeder
from baton.v1 import scheduler_pb2 as pb
from tests.support.fakes.scripted_scheduler import ScriptedScheduler
from tests.support.rigs.batch_rig import ended, line, read, start, texts
from tests.support.rigs.gateway_rig import gateway

EMBEDDINGS = "/v1/embeddings"


class IdleScheduler(ScriptedScheduler):
    load_delays_s = ()

    async def ListModels(self, request, context):
        offer = {"name": "m", "ready": True, "context_tokens": 99, "parses": True}
        offer |= {"tokens": True, "text": True, "embeddings": True}
        return pb.ListModelsResponse(models=[offer], caller={"tenant": "t", "weight": 1})

    async def IssueBatchToken(self, request, context):
        return pb.IssueBatchTokenResponse(token="baton-batch.token", tenant="t")

    async def GetLoad(self, request, context):
        await asyncio.sleep(self.load_delays_s.pop(0) if self.load_delays_s else 0)
        return pb.GetLoadResponse(ready=True, slots=8, free_slots=8)

    def answer(self, start, text="ok"):
        self.emit(start, [1], text)
        self.end(start)


@pytest.fixture
async def scheduler():
    scheduler = IdleScheduler()
    await scheduler.start()
    yield scheduler
    await scheduler.stop()


@pytest.fixture
async def sdk(scheduler):
    async with gateway(scheduler.address, resume_timeout_s=0) as caller:
        yield caller.sdk


@pytest.mark.parametrize(
    "code",
    [
        *(StatusCode.RESOURCE_EXHAUSTED, StatusCode.UNAVAILABLE, StatusCode.DEADLINE_EXCEEDED),
        *(StatusCode.ABORTED, StatusCode.NOT_FOUND, StatusCode.ALREADY_EXISTS),
    ],
)
async def test_overload_or_an_outage_makes_a_line_wait_and_it_is_sent_again_as_it_was(
    sdk, scheduler, code
):
    batch = await start(sdk, [line("a")])
    scheduler.end(first := await scheduler.accept(), code, retry_after_ms=1)
    scheduler.answer(second := await scheduler.accept())
    batch = await ended(sdk, batch)
    assert (await texts(sdk, batch), batch.error_file_id) == ([("a", "ok")], None)
    assert (second.api_key, second.request.batch_id) == ("baton-batch.token", batch.id)
    assert second.request.sampling.seed == first.request.sampling.seed
    same_id, mark, _ = second.request.request_id.partition("#")
    assert (same_id, bool(mark)) == (first.request.request_id, code is StatusCode.ALREADY_EXISTS)


@pytest.mark.parametrize(
    "code, status", [(StatusCode.INVALID_ARGUMENT, 400), (StatusCode.INTERNAL, 500)]
)
async def test_a_line_that_is_itself_bad_fails_once(sdk, scheduler, code, status):
    batch = await start(sdk, [line("a")])
    scheduler.end(await scheduler.accept(), code, message="its own fault")
    batch = await ended(sdk, batch)
    (result,) = await read(sdk, batch.error_file_id)
    assert (batch.status, batch.output_file_id) == ("completed", None)
    assert result["response"]["status_code"] == status and scheduler.starts.empty()
    assert result["response"]["body"]["error"]["message"] == "its own fault"


async def test_a_line_with_no_seed_gets_one_from_its_batch_and_custom_id(sdk, scheduler):
    lines = [line("a", prompt="x"), line("b", prompt="x"), line("c", prompt="x", seed=7)]
    seeds = []
    for _ in range(2):
        await start(sdk, lines)
        seeds += [(await scheduler.accept()).request.sampling.seed for _ in lines]
    assert seeds.count(7) == 2 and len(set(seeds)) == 5


async def test_a_server_s_reply_is_kept_on_one_line_whatever_it_is(sdk, scheduler):
    vector = {"data": [{"embedding": [0.5, 1]}], "usage": {"prompt_tokens": 3}}
    replies = {
        "good": [(503, b"busy"), (200, json.dumps(vector, indent=2).encode())],
        "junk": [(200, b"<html>\n")],
    }
    batch = await start(sdk, [line(name, EMBEDDINGS, input=name) for name in replies], EMBEDDINGS)
    for _ in range(3):
        sent = await scheduler.accept()
        status, data = replies[json.loads(sent.request.passthrough.body)["input"]].pop(0)
        scheduler.reply(sent, data, status=status, content_type="application/json")
        scheduler.end(sent)
    batch = await ended(sdk, batch)
    (good,), (junk,) = await read(sdk, batch.output_file_id), await read(sdk, batch.error_file_id)
    assert (good["response"]["body"], batch.usage.total_tokens) == (vector, 3)
    assert junk["response"]["status_code"] == 502
    assert junk["response"]["body"]["error"]["message"].endswith("<html>\n")


async def test_a_batch_goes_on_after_its_scheduler_was_too_slow_to_answer(
    sdk, scheduler, monkeypatch
):
    monkeypatch.setattr(feeder, "ANSWER_S", 0.3)
    scheduler.load_delays_s = [5]
    batch = await start(sdk, [line("a")])
    scheduler.answer(await scheduler.accept())
    assert await texts(sdk, await ended(sdk, batch)) == [("a", "ok")]
