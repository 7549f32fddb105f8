"""A request that has no connection."""

import asyncio
import contextlib
import json

import pytest

from baton.client import AsyncClient
from baton.gateway import ApiSettings
from baton.gateway.cells.cell import Cell
from baton.gateway.cells.failover import Failover
from baton.gateway.cells.pool import CellPool
from baton.gateway.cells.router import Router
from baton.gateway.http.limits import RequestLimiter
from baton.gateway.http.middleware import Middleware
from baton.gateway.openai.routes import APIS
from baton.gateway.pipeline.detached import LineRun
from baton.gateway.pipeline.service import BatchLine, Pipeline
from baton.telemetry.tracing import Tracing
from tests.support.rigs.cells_rig import address, occupy
from tests.support.rigs.server_rig import serving, until


@contextlib.asynccontextmanager
async def lines(scheduler):
    settings = ApiSettings()
    pool = CellPool([scheduler], lambda at: Cell(AsyncClient(at), False, settings.urgency))
    limiter = RequestLimiter(settings)
    pipeline = Pipeline(settings, Router(pool, Failover(pool)), limiter)
    middleware = Middleware(limiter, Tracing("test"))

    def line(api="cmpl-", **body):
        data = json.dumps({"prompt": "ab", "max_tokens": 4} | body).encode()
        return LineRun(
            pipeline, middleware, APIS[api], BatchLine(data, "", "acme", 10, "b", "cmpl-1", 42)
        )

    line.limiter = limiter
    try:
        yield line
    finally:
        pipeline.close()
        await pool.close()


@pytest.mark.parametrize(("given", "seed"), [(None, 42), (-1, 42), (0, 0)])
async def test_a_line_is_scheduled_as_its_batch_says_and_keeps_its_own_seed(scheduler, given, seed):
    async with lines(scheduler.address) as line:
        for model, more in (("own", {}), ("served", {"suffix": "passed through"})):
            claims = {"tenant": "globex", "priority": -10, "request_id": "mine", "seed": given}
            running = asyncio.create_task(line(model=model, **claims, **more).run())
            request = (await scheduler.starts.get()).request
            running.cancel()
            sent = (request.tenant, request.priority, request.batch_id, request.request_id)
            assert sent == ("acme", 10, "b", "cmpl-1") and request.sampling.seed == seed
        assert json.loads(request.passthrough.body)["seed"] == seed


async def test_a_line_gets_the_reply_that_a_caller_would():
    async with serving(max_waiting_requests=1) as rig, lines(address(rig)) as line:
        worker = await rig.worker(steps=0, max_sequences=1)
        first = line()
        running = asyncio.create_task(first.run())
        await rig.state(lambda model: model.running)
        assert not first.has_begun and line.limiter.idle.is_set()
        worker.allow(1)
        await until(lambda: first.has_begun)
        worker.allow()
        status, body, retry_after_s = await running
        assert (status, json.loads(body)["choices"][0]["text"], retry_after_s) == (
            200,
            "abab",
            None,
        )
        status, body, _ = await line(stream=True).run()
        assert (status, json.loads(body)["error"]["param"]) == (400, "stream")


async def test_a_line_that_is_refused_for_now_is_told_when_to_come_back():
    async with serving(max_waiting_requests=1) as rig, lines(address(rig)) as line:
        await rig.worker(steps=0, max_sequences=1)
        await occupy(rig, 1)
        await rig.state(lambda model: model.running)
        await occupy(rig, 1)
        result = await line().run()
        assert result.status == 429 and result.retry_after_s > 0
