"""A real server in the test's own process, with echo workers and clients of the bare protocol."""

import asyncio
import contextlib
import inspect
from array import array
from collections import defaultdict
from dataclasses import dataclass, field, fields

import aiohttp
import grpc

from baton.net.channels import CHANNEL_OPTIONS
from baton.v1 import scheduler_pb2 as pb
from baton.v1.scheduler_pb2_grpc import SchedulerServiceStub
from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.server.app import running
from scheduler_svc.server.settings import ServerSettings
from tests.support.fakes.echo_worker import BYTES, EchoWorker, hello

_SAMPLING = set(pb.GenerateRequest().sampling.DESCRIPTOR.fields_by_name)
_CODES = {code.value[0]: code for code in grpc.StatusCode}


async def until(condition, timeout_s=30):
    """Returns the first true value of `condition()`, which may be a coroutine."""
    async with asyncio.timeout(timeout_s):
        while True:
            value = condition()
            if value := await value if inspect.isawaitable(value) else value:
                return value
            await asyncio.sleep(0.002)


def ask(prompt=None, **values) -> pb.GenerateRequest:
    """A str is text, and bytes or a list are token ids. Sampling's fields go beside the others."""
    sampling = {name: values.pop(name) for name in _SAMPLING & set(values)}
    if prompt is not None:
        is_text = isinstance(prompt, str)
        values["prompt" if is_text else "prompt_token_ids"] = prompt if is_text else list(prompt)
    return pb.GenerateRequest(sampling=sampling, **values)


@dataclass
class Answer:
    accepted: pb.Accepted | None = None
    weights: str = ""
    token_ids: list[int] = field(default_factory=list)
    tokens_in_runs: int = 0
    pieces: list[str] = field(default_factory=list)
    ended: pb.Ended | None = None

    @property
    def text(self):
        return "".join(self.pieces)

    @property
    def code(self):
        return _CODES[self.ended.code]


class Many:
    """One GenerateMany call, which checks the order of what it reads."""

    def __init__(self, stub, **options):
        self.call = stub.GenerateMany(**options)
        self.answers: dict[int, Answer] = defaultdict(Answer)
        self.messages = 0
        self._handles = 0
        self._reader = asyncio.create_task(self._read())

    async def start(self, *requests, **options) -> list[int]:
        handles = range(self._handles + 1, self._handles + 1 + len(requests))
        self._handles += len(requests)
        pairs = zip(handles, requests, strict=True)
        await self.send(starts=[pb.Start(handle=h, request=r, **options) for h, r in pairs])
        return list(handles)

    async def send(self, **commands):
        await self.call.write(pb.GenerateManyRequest(**commands))

    async def open(self, request, tokens=0, **options) -> int:
        """Starts a request, and waits until it is accepted and has that many tokens."""
        (handle,) = await self.start(request, **options)
        answer = self.answers[handle]
        await self._until(lambda: answer.accepted and len(answer.token_ids) >= tokens)
        return handle

    async def result(self, handle) -> Answer:
        await self._until(lambda: self.answers[handle].ended)
        return self.answers[handle]

    async def run(self, request, **options) -> Answer:
        (handle,) = await self.start(request, **options)
        return await self.result(handle)

    async def status(self):
        await self._reader
        return await self.call.code(), await self.call.details()

    async def _until(self, condition):
        await until(lambda: condition() or self._reader.done())
        assert condition(), await self.status()

    async def _read(self):
        with contextlib.suppress(grpc.aio.AioRpcError, asyncio.CancelledError):
            async for message in self.call:
                self.messages += 1
                self._take(message)

    def _take(self, message):
        for accepted in message.accepted:
            assert self.answers[accepted.handle] == Answer()
            self.answers[accepted.handle].accepted = accepted
        for began in message.began:
            assert not self.answers[began.handle].weights
            self.answers[began.handle].weights = began.weights
        for run in message.runs:
            token_ids = iter(array("i", run.token_ids))
            for answer in map(self.answers.get, run.handles):
                assert answer.weights and not answer.ended
                answer.token_ids += [next(token_ids) for _ in range(run.tokens_each)]
                answer.tokens_in_runs += run.tokens_each
        token_ids = iter(message.token_ids)
        for handle, n, text in zip(
            message.handles, message.token_counts, message.texts, strict=True
        ):
            answer = self.answers[handle]
            assert answer.accepted and not answer.ended and (answer.weights or not n)
            answer.token_ids += [next(token_ids) for _ in range(n)]
            answer.pieces.append(text)
        for ended in message.ended:
            assert not self.answers[ended.handle].ended
            self.answers[ended.handle].ended = ended


class Rig:
    """Clients and workers of the scheduler at `port`."""

    def __init__(self, port, http_port):
        self.port, self.http_port = port, http_port
        self._channels = []
        self.stub = SchedulerServiceStub(self.channel())

    def channel(self, *options):
        """Each has a connection of its own."""
        options = (*CHANNEL_OPTIONS, ("grpc.use_local_subchannel_pool", 1), *options)
        self._channels.append(grpc.aio.insecure_channel(f"127.0.0.1:{self.port}", options))
        return self._channels[-1]

    def many(self, **options) -> Many:
        return Many(self.stub, **options)

    def attach(self, greeting, **behaviour) -> EchoWorker:
        return EchoWorker(self.channel(), greeting, **behaviour)

    async def worker(self, *identity, tokenizer=BYTES, **values) -> EchoWorker:
        """Takes the arguments of `hello` and EchoWorker, and waits for the Welcome."""
        behaviour = {k: values.pop(k) for k in ("steps", "ignore", "heartbeats") if k in values}
        greeting = hello(*identity, tokenizer=tokenizer, **values)
        worker = self.attach(greeting, tokenizer=tokenizer, **behaviour)
        await until(lambda: worker.welcome or worker.call.done())
        assert worker.welcome, await worker.status()
        return worker

    async def models(self, max_requests=100) -> dict[str, pb.ModelState]:
        cluster = await self.stub.GetCluster(pb.GetClusterRequest(max_requests=max_requests))
        return {model.name: model for model in cluster.models}

    async def state(self, condition=lambda _: True, model="echo") -> pb.ModelState:
        """The model's state, once it meets the condition."""

        async def look():
            state = (await self.models()).get(model)
            return state if state and condition(state) else None

        return await until(look)

    async def reach(self, request_id, state):
        await self.state(
            lambda m: (request_id, state) in [(r.request_id, r.state) for r in m.requests]
        )

    async def idle(self):
        await self.state(
            lambda m: (
                not (m.waiting or m.running)
                and not any(worker.kv_blocks_used or worker.sequences for worker in m.workers)
            )
        )

    async def http_status(self, path) -> int:
        url = f"http://127.0.0.1:{self.http_port}{path}"
        async with aiohttp.ClientSession() as session, session.get(url) as response:
            return response.status

    async def close(self):
        for channel in self._channels:
            await channel.close()


@contextlib.asynccontextmanager
async def serving(**values):
    """Takes the fields of ServerSettings and CoreSettings."""
    core = {
        each.name: values.pop(each.name) for each in fields(CoreSettings) if each.name in values
    }
    # On a loaded machine a healthy worker can be silent for longer than the default.
    settings = ServerSettings(**{"port": 0, "http_port": 0, "worker_timeout_s": 60} | values)
    crashes = []
    async with running(
        settings, CoreSettings(**{"stall_timeout_s": 60} | core), crashes.append
    ) as ports:
        rig = Rig(*ports)
        try:
            yield rig
        finally:
            await rig.close()
            if crashes:
                raise crashes[0]
