"""A small worker for tests of the server. Its answer is its prompt, over and over.

A test can ration its steps, make it sit on an order, or send any message in its name.
"""

import asyncio
import contextlib
from array import array
from collections import deque
from dataclasses import dataclass
from math import inf

import grpc

from baton.net.protocol import tokenizer_digest
from baton.v1 import common_pb2
from baton.v1 import worker_pb2 as pb
from baton.v1.worker_pb2_grpc import WorkerServiceStub

EOS = 256
BYTES = pb.Tokenizer(
    chat_template="{% for m in messages %}"
    "{% if m.role == 'oracle' %}{{ raise_exception('no oracles: ' + m.content) }}{% endif %}"
    "{{ m.role }}:{{ m.content }};{% endfor %}"
)
ROLES = {
    "prefill": common_pb2.ROLE_PREFILL,
    "decode": common_pb2.ROLE_DECODE,
    "mixed": common_pb2.ROLE_MIXED,
}
_REPLIES = {
    "pause": pb.UPDATE_KIND_PAUSED,
    "swap_out": pb.UPDATE_KIND_SWAPPED_OUT,
    "swap_in": pb.UPDATE_KIND_SWAPPED_IN,
    "pull": pb.UPDATE_KIND_PULLED,
    "release": pb.UPDATE_KIND_RELEASED,
}


def hello(name="w", role="mixed", model="echo", tokenizer=BYTES, instance="", **budgets):
    return pb.Hello(
        protocol_version=1,
        name=name,
        role=ROLES[role],
        instance=instance,
        model=pb.ModelInfo(
            name=model,
            weights="v1",
            context_tokens=2**21,
            vocab_size=257,
            eos_token_ids=[EOS],
            tokenizer_digest=tokenizer_digest(tokenizer) if tokenizer else "",
            block_tokens=16,
            kv_bytes_per_token=64,
        ),
        budgets={"kv_blocks": 2**17, "max_sequences": 256, "batch_tokens": 4096} | budgets,
        abilities=pb.Abilities(chunk=True, transfer=True, pause=True),
        step_costs=pb.StepCosts(memory_ms=1, compute_token_ms=0.001),
        kv_address="127.0.0.1:1",  # nobody calls it: a pull is only reported
    )


def run_of(tokens):
    """A DecodeRun, from the tokens of each attempt."""
    steps = len(next(iter(tokens.values())))
    token_ids = array("i", [token for each in tokens.values() for token in each]).tobytes()
    return pb.DecodeRun(attempts=array("Q", [*tokens]).tobytes(), steps=steps, token_ids=token_ids)


@dataclass
class _Sequence:
    place: pb.Place
    length: int
    filled: bool = False
    granted: int = 0


class EchoWorker:
    def __init__(self, channel, greeting, tokenizer=BYTES, steps=inf, ignore=(), heartbeats=True):
        self.hello, self.tokenizer = greeting, tokenizer
        self.ignore, self.heartbeats = set(ignore), heartbeats
        self.orders: list[pb.Order] = []
        self.received: list[str] = []  # the kind of each message but Orders
        self.sequences: dict[int, _Sequence] = {}
        self.tokens_sampled = 0
        self.welcome = None
        self.call = WorkerServiceStub(channel).Attach()
        self._steps, self._batches = steps, deque()
        self._outbox = deque([pb.AttachRequest(hello=greeting)])
        self._wake = asyncio.Event()
        self._listener = asyncio.create_task(self._listen())
        writer = asyncio.create_task(self._write())
        self.call.add_done_callback(lambda _: writer.cancel())

    @property
    def places(self) -> list[pb.Place]:
        return [order.place for order in self.orders if order.HasField("place")]

    def allow(self, steps=inf):
        self._steps = steps
        self._wake.set()

    def send(self, **message):
        self._outbox.append(pb.AttachRequest(**message))
        self._wake.set()

    async def status(self):
        """Waits for the stream's end."""
        await self._listener
        # In grpc.aio a write that meets the end shows as INTERNAL, until the real status is read.
        for _ in range(500):
            if await self.call.code() is grpc.StatusCode.INTERNAL:
                await asyncio.sleep(0.002)
        return await self.call.code(), await self.call.details()

    async def _listen(self):
        with contextlib.suppress(grpc.aio.AioRpcError, asyncio.CancelledError):
            async for message in self.call:
                if not message.HasField("orders"):
                    self.received.append(message.WhichOneof("message"))
                if message.HasField("tokenizer_wanted"):
                    self.send(tokenizer=self.tokenizer)
                if message.HasField("welcome"):
                    self.welcome = message.welcome
                for order in message.orders.orders:
                    self._obey(order)
                self._wake.set()

    async def _write(self):
        with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            async for message in self._speak():
                await self.call.write(message)

    async def _speak(self):
        while True:
            if self._outbox:
                yield self._outbox.popleft()
            elif self._steps and (report := self._step()):
                self._steps -= 1
                yield pb.AttachRequest(report=report)
            else:
                self._wake.clear()
                try:
                    async with asyncio.timeout(0.05):
                        await self._wake.wait()
                except TimeoutError:
                    if self.welcome and self.heartbeats:
                        yield pb.AttachRequest(report=pb.Report())

    def _obey(self, order):
        self.orders.append(order)
        kind = order.WhichOneof("order")
        if kind == "place":
            self.sequences[order.place.attempt] = _Sequence(order.place, len(order.place.token_ids))
        elif kind == "batch":
            self._batches.append(order.batch)
        elif kind == "grants":
            for attempt, position in zip(
                order.grants.attempts, order.grants.positions, strict=True
            ):
                if attempt in self.sequences:
                    self.sequences[attempt].granted = position
        elif kind not in self.ignore:
            attempt = order.pull.attempt if kind == "pull" else getattr(order, kind)
            if sequence := self.sequences.get(attempt):
                sequence.filled |= kind == "pull"
                sequence.granted *= kind in ("pull", "swap_in")
                if kind == "release":
                    del self.sequences[attempt]
                self.send(report=pb.Report(updates=[{"attempt": attempt, "kind": _REPLIES[kind]}]))

    def _step(self):
        due = [a for a, s in self.sequences.items() if s.filled and s.length <= s.granted]
        if not (due or self._batches):
            return None
        report = pb.Report(step={"duration_ms": 1, "decodes": len(due)})
        if self._batches:
            report.batch.SetInParent()
            for chunk in self._batches.popleft().chunks:
                sequence = self.sequences.get(chunk.attempt)
                report.batch.computed.append(chunk.end if sequence else 0)
                report.batch.fresh.append(chunk.end - chunk.start if sequence else 0)
                if sequence and not sequence.filled and chunk.end == sequence.length:
                    sequence.filled = True
                    due.append(chunk.attempt)
        for attempt in due:
            self._sample(attempt, report)
        return report

    def _sample(self, attempt, report):
        sequence = self.sequences[attempt]
        place = sequence.place
        token = place.token_ids[sequence.length % place.prompt_tokens]
        sequence.length += 1
        self.tokens_sampled += 1
        report.attempts.append(attempt)
        report.token_ids.append(token)
        full = sequence.length - place.prompt_tokens == place.sampling.max_tokens
        if full or token in place.sampling.stop_token_ids:
            del self.sequences[attempt]
            report.updates.add(attempt=attempt, kind=pb.UPDATE_KIND_FINISHED)
