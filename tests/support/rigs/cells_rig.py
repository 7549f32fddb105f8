"""Several real schedulers in the test's own process, and calls through a gateway before them."""

import asyncio
import contextlib

from tests.support.fakes.echo_worker import BYTES, hello
from tests.support.rigs.gateway_rig import TEXT
from tests.support.rigs.server_rig import ask, serving, until


def address(rig):
    return f"127.0.0.1:{rig.port}"


@contextlib.asynccontextmanager
async def cells(count=2, **values):
    """Each rig's `stop()` ends its scheduler early."""
    async with contextlib.AsyncExitStack() as stack:
        rigs = []
        for _ in range(count):
            own = await stack.enter_async_context(contextlib.AsyncExitStack())
            rigs.append(await own.enter_async_context(serving(**values)))
            rigs[-1].stop = own.aclose
        yield rigs


async def worker_with(rig, weights="v1", tokenizer=BYTES, context_tokens=2**21, **behaviour):
    greeting = hello(tokenizer=tokenizer)
    greeting.model.weights, greeting.model.context_tokens = weights, context_tokens
    worker = rig.attach(greeting, tokenizer=tokenizer, **behaviour)
    await until(lambda: worker.welcome)
    return worker


async def occupy(rig, requests, priority=0):
    """Sends requests round the gateway, to a cell whose worker takes no steps."""
    many = rig.many()
    for _ in range(requests):
        await many.open(ask("x", priority=priority))


def complete(caller, headers=None, **fields) -> asyncio.Task:
    body = {"model": "echo", "prompt": "ab", "max_tokens": 4} | fields
    return asyncio.create_task(caller.post(TEXT, body, headers))


async def text_of(call) -> str:
    got = await call
    assert got.status == 200, got.data
    if got.headers["Content-Type"].startswith("application/json"):
        return got.json["choices"][0]["text"]
    assert got.events[-1] == "[DONE]", got.events[-1]
    return "".join(event["choices"][0]["text"] for event in got.events[:-1])
