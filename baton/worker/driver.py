"""Joins the network loop to the engine on the model's thread."""

import asyncio
from functools import partial

from baton.telemetry.tracing import Tracing
from baton.v1 import common_pb2
from baton.v1 import worker_pb2 as pb
from baton.worker.connection import Send
from baton.worker.engine import Engine
from baton.worker.identity import identity
from baton.worker.loop.block_copies import BlockCopies
from baton.worker.loop.epoch import Epoch
from baton.worker.loop.reporting import Reporter
from baton.worker.loop.spans import AttemptSpans
from baton.worker.loop.step_loop import StepLoop
from baton.worker.loop.thread import ModelThread


class Driver:
    def __init__(
        self,
        engine: Engine,
        thread: ModelThread,
        name: str | None,
        role: "common_pb2.Role.ValueType",
        tracing: Tracing,
        report_interval_ms: float,
    ) -> None:
        self.tokenizer = engine.tokenizer
        self._engine = engine
        self._identity = identity(name, role, engine.tokenizer)
        self._spans = AttemptSpans(tracing, self._identity.name)
        self._thread = thread
        self._loop = asyncio.get_running_loop()
        self._report_interval_s = report_interval_ms / 1000
        self._epoch: Epoch | None = None
        self._reporter: Reporter | None = None

    async def begin_epoch(self, send: Send) -> pb.Hello:
        """Returns once every sequence has been dropped. Only later reports go to `send`."""
        if tiers := self._engine.cache_tiers:
            tiers.end_shares()
        return await self._thread.call(partial(self._begin_epoch, send))

    def welcome(self, welcome: pb.Welcome) -> None:
        if self._reporter and welcome.report_steps:
            hold = self._reporter.hold_decodes
            self._thread.post(partial(hold, self._report_interval_s, welcome.report_steps))

    def deliver(self, orders: pb.Orders) -> None:
        self._thread.post(partial(self._apply, orders))
        if tiers := self._engine.cache_tiers:
            for order in orders.orders:
                if order.HasField("share_blocks"):
                    tiers.share(order.share_blocks)

    def count_tokens(self) -> int:
        """Of all live sequences. They are copied first, since the model's thread changes them."""
        sequences = list(self._epoch.sequences.values()) if self._epoch else []
        return sum(len(sequence.token_ids) for sequence in sequences)

    def _begin_epoch(self, send: Send) -> pb.Hello:
        if self._epoch is not None:
            self._epoch.close()
        hello = pb.Hello()
        hello.CopyFrom(self._engine.describe())
        hello.MergeFrom(self._identity)
        hello.abilities.packed_tokens = True
        engine, thread, loop = self._engine, self._thread, self._loop
        copies = BlockCopies(engine, thread, loop, send)
        self._epoch = Epoch(engine, hello.model, self._spans, thread, loop, copies)
        self._reporter = Reporter(self._epoch, send)
        steps = StepLoop(self._epoch, hello.step_costs, self._thread, self._reporter)
        self._thread.keep_stepping(steps.tick)
        return hello

    def _apply(self, orders: pb.Orders) -> None:
        assert self._epoch is not None, "orders follow a Hello"
        self._epoch.apply(orders)
