"""A real scheduler, a real client, and adapters in front of mock servers, all in this process."""

import asyncio
import contextlib
import json

from baton.adapter import EngineSettings, Vocabulary
from baton.adapter.serving import run_adapter
from baton.client import AsyncClient, Passthrough
from baton.v1 import worker_pb2
from baton.worker.shutdown import Shutdown
from tests.support.fakes.mock_servers import EOS, MODEL
from tests.support.rigs.server_rig import serving, until


def load_bytes(source):
    return Vocabulary(worker_pb2.Tokenizer(), EOS + 1, (EOS,))


def chat(content="hello", **fields) -> Passthrough:
    body = {"model": MODEL, "messages": [{"role": "user", "content": content}], "max_tokens": 6}
    return Passthrough("/v1/chat/completions", json.dumps(body | fields).encode())


async def read_tokens(stream, count):
    token_ids = []
    while len(token_ids) < count:
        token_ids += (await stream.read()).token_ids
    return token_ids


class Engines:
    def __init__(self, rig, client, stack):
        self.rig, self.client, self._stack = rig, client, stack
        self.tasks = {}
        self.shutdown = Shutdown(30)

    async def start(self, server):
        return await self._stack.enter_async_context(server)

    def adapt(self, url, name="engine", load=load_bytes, **flags) -> asyncio.Task:
        address = f"127.0.0.1:{self.rig.port}"
        flags = {"health_timeout_s": 60} | flags
        settings = EngineSettings(url=url, scheduler=address, name=name, **flags)
        self.tasks[name] = asyncio.create_task(run_adapter(settings, load, self.shutdown))
        return self.tasks[name]

    async def add(self, server, name="engine", **flags):
        """Starts the server and its adapter, and returns the server once they have joined."""
        await self.start(server)
        self.adapt(server.url, name, **flags)
        await self.joined(name)
        return server

    async def workers(self) -> dict:
        return {w.name: w for model in (await self.rig.models()).values() for w in model.workers}

    async def joined(self, name="engine"):
        async def look():
            assert not self.tasks[name].done(), self.tasks[name].result()
            return (await self.workers()).get(name)

        return await until(look)

    async def gone(self, name="engine"):
        async def look():
            return name not in await self.workers()

        await until(look)

    async def close(self):
        for task in self.tasks.values():
            task.cancel()
        await asyncio.gather(*self.tasks.values(), return_exceptions=True)


@contextlib.asynccontextmanager
async def engines(**scheduler_flags):
    async with contextlib.AsyncExitStack() as stack:
        rig = await stack.enter_async_context(serving(**scheduler_flags))
        client = await stack.enter_async_context(AsyncClient(f"127.0.0.1:{rig.port}"))
        cluster = Engines(rig, client, stack)
        try:
            yield cluster
        finally:
            await cluster.close()
