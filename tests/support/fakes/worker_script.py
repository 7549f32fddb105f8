"""A scheduler that does only what a test tells it, over real gRPC, and builders for its orders."""

import asyncio
import contextlib
import itertools
import json
import sys
from array import array
from collections import defaultdict

import grpc
import xxhash

import decode_worker
from baton.net.channels import SERVER_OPTIONS
from baton.v1 import common_pb2
from baton.v1 import worker_pb2 as pb
from baton.v1.worker_pb2_grpc import add_WorkerServiceServicer_to_server
from worker_runtime.settings import WorkerSettings

BLOCK_TOKENS = 16
SECRET = b"the attempt's secret"
PATIENCE_S = 60

_WORKER_MAIN = """
import asyncio, json, logging, sys
import decode_worker
from worker_runtime.settings import WorkerSettings
logging.basicConfig(level=logging.INFO)
asyncio.run(decode_worker.serve(WorkerSettings(**json.loads(sys.argv[1])), mixed=True))
assert "torch" not in sys.modules
"""


def block_hashes(prompt):
    hasher, hashes = xxhash.xxh64(), []
    for end in range(BLOCK_TOKENS, len(prompt), BLOCK_TOKENS):
        hasher.update(repr(list(prompt[end - BLOCK_TOKENS : end])).encode())
        hashes.append(hasher.intdigest())
    return hashes


def place(attempt, prompt, max_tokens=8, *, answer=(), spans=(), traceparent="", **sampling):
    return pb.Order(
        place=pb.Place(
            attempt=attempt,
            token_ids=[*prompt, *answer],
            prompt_tokens=len(prompt),
            sampling=common_pb2.Sampling(max_tokens=max_tokens, **sampling),
            block_hashes=[] if spans else block_hashes(prompt),
            encoder_spans=[common_pb2.EncoderSpan(start=s, length=n, data=d) for s, n, d in spans],
            kv_secret=SECRET,
            traceparent=traceparent,
        )
    )


def batch(*chunks):
    """Each chunk is (attempt, start, end), then the indexes of any spans to encode."""
    chunks = [pb.Chunk(attempt=a, start=s, end=e, encode=encode) for a, s, e, *encode in chunks]
    return pb.Order(batch=pb.Batch(chunks=chunks))


def grant(attempt, position=1_000_000):
    return pb.Order(grants=pb.Grants(attempts=[attempt], positions=[position]))


def pull(attempt, address, source_attempt, end, secret=SECRET):
    order = pb.Pull(
        attempt=attempt,
        source_address=address,
        source_attempt=source_attempt,
        source_secret=secret,
        end=end,
    )
    return pb.Order(pull=order)


def copy(copy_id, hashes, to, source=None, secret=SECRET):
    """`source` is another worker's stream, or an address."""
    address = source.hello.kv_address if isinstance(source, Attached) else source
    order = pb.CopyBlocks(id=copy_id, block_hashes=hashes, to=to)
    if address:
        order.source_address, order.source_secret = address, secret
    return pb.Order(copy_blocks=order)


def share(copy_id, hashes, lifetime_ms=600_000):
    order = pb.ShareBlocks(id=copy_id, secret=SECRET, block_hashes=hashes, lifetime_ms=lifetime_ms)
    return pb.Order(share_blocks=order)


def drop(hashes):
    return pb.Order(drop_blocks=pb.DropBlocks(block_hashes=hashes))


def whole(attempt, prompt, max_tokens=8, **more):
    """The orders that run a request from start to end."""
    placed = place(attempt, prompt, max_tokens, **more)
    return placed, batch((attempt, 0, len(prompt))), grant(attempt)


def kind_name(update):
    return pb.UpdateKind.Name(update.kind).removeprefix("UPDATE_KIND_")


class Attached:
    """One worker's stream, and all that has been reported on it."""

    def __init__(self, hello):
        self.hello = hello
        self.tokenizer = None
        self.leaving = False
        self.heartbeats = 0
        self.reports = []
        self.batches = []
        self.copies = {}
        self.tokens = defaultdict(list)
        self.updates = defaultdict(list)
        self.outbox = asyncio.Queue()
        self._changed = asyncio.Event()

    def order(self, *orders):
        self.outbox.put_nowait(pb.AttachResponse(orders=pb.Orders(orders=orders)))

    def drained(self):
        self.outbox.put_nowait(pb.AttachResponse(drained=pb.Drained()))

    def cut(self, code=grpc.StatusCode.UNAVAILABLE):
        self.outbox.put_nowait(code)

    async def until(self, condition):
        async with asyncio.timeout(PATIENCE_S):
            while not condition():
                self._changed.clear()
                await self._changed.wait()

    async def next_update(self, attempt, expected):
        await self.until(lambda: self.updates[attempt])
        update = self.updates[attempt].pop(0)
        assert kind_name(update) == expected, update
        return update

    async def answer(self, attempt):
        await self.next_update(attempt, "FINISHED")
        return self.tokens[attempt]

    async def copied(self, copy_id):
        """The copy's (blocks, copied_blocks). The rest is in `copies`."""
        await self.until(lambda: copy_id in self.copies)
        return self.copies[copy_id].blocks, self.copies[copy_id].copied_blocks

    async def run_batch(self, *chunks):
        """Orders a batch when no other is in flight, and returns its (computed, fresh)."""
        before = len(self.batches)
        self.order(batch(*chunks))
        await self.until(lambda: len(self.batches) > before)
        return list(self.batches[before].computed), list(self.batches[before].fresh)

    async def settle(self):
        """Returns when the orders so far have been applied and one more step has had its turn."""
        await self.run_batch()

    def note(self, request):
        report = request.report
        if request.HasField("leaving"):
            self.leaving = True
        elif not report.ListFields():
            self.heartbeats += 1
        else:
            self.reports.append(report)
            if report.HasField("batch"):
                self.batches.append(report.batch)
            for run in report.runs:
                token_ids = iter(array("i", run.token_ids))
                for attempt in array("Q", run.attempts):
                    self.tokens[attempt] += itertools.islice(token_ids, run.steps)
            for attempt, token_id in zip(report.attempts, report.token_ids, strict=True):
                self.tokens[attempt].append(token_id)
            for copied in report.copies:
                assert self.copies.setdefault(copied.id, copied) is copied, "it has two results"
            for update in report.updates:
                self.updates[update.attempt].append(update)
        self._changed.set()


class ScriptedScheduler:
    """Use it with `async with`. It ends the workers that it started."""

    def __init__(self):
        self.refusals = []  # status codes to answer the next Hellos with
        self.want_tokenizer = False
        self.report_steps = 0
        self._epochs = itertools.count(1)
        self._joined = defaultdict(asyncio.Queue)
        self._tasks = []
        self._processes = []

    async def __aenter__(self):
        self._server = grpc.aio.server(options=SERVER_OPTIONS)
        add_WorkerServiceServicer_to_server(self, self._server)
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        await self._server.start()
        return self

    async def __aexit__(self, *_):
        for process in self._processes:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._server.stop(None)

    def run(self, serving):
        """Runs a worker's coroutine in this process."""
        self._tasks.append(asyncio.create_task(serving))
        return self._tasks[-1]

    async def spawn(self, name, **settings):
        """Starts a toy worker as a process of its own."""
        settings = {"model": "toy", "scheduler": self.address, "name": name, **settings}
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-c", _WORKER_MAIN, json.dumps(settings), stderr=asyncio.subprocess.PIPE
        )
        self._processes.append(process)
        return process

    async def toy(self, name="toy", **settings):
        """Starts a toy worker in this process, and returns its stream."""
        settings = {"model": "toy", "toy_step_ms": 0, "name": name, **settings}
        self.run(decode_worker.serve(WorkerSettings(scheduler=self.address, **settings)))
        return await self.joined(name)

    async def rejoined(self, worker):
        """Cuts a worker's stream, and returns its next."""
        worker.cut()
        return await self.joined(worker.hello.name)

    async def joined(self, name):
        return await asyncio.wait_for(self._joined[name].get(), PATIENCE_S)

    async def Attach(self, requests, context):
        worker = Attached((await context.read()).hello)
        if self.refusals:
            await context.abort(self.refusals.pop(0), "as the test asked")
        if self.want_tokenizer:
            await context.write(pb.AttachResponse(tokenizer_wanted=pb.TokenizerWanted()))
            worker.tokenizer = (await context.read()).tokenizer
        welcome = pb.Welcome(
            epoch=next(self._epochs), heartbeat_ms=20, report_steps=self.report_steps
        )
        await context.write(pb.AttachResponse(welcome=welcome))
        reader = asyncio.create_task(self._read(worker, context))
        try:
            while isinstance(message := await worker.outbox.get(), pb.AttachResponse):
                await context.write(message)
            await context.abort(message, "as the test asked")
        finally:
            reader.cancel()

    async def _read(self, worker, context):
        while (request := await context.read()) is not grpc.aio.EOF:
            if not worker.heartbeats:  # the first one shows that Welcome has arrived
                self._joined[worker.hello.name].put_nowait(worker)
            worker.note(request)
