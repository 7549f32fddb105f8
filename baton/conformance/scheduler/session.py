"""The checker's side of the worker's stream. Reports are read only while a rule waits."""

import asyncio
import contextlib
import itertools
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import grpc

from baton.conformance.launcher import Launcher
from baton.conformance.results import Violation
from baton.conformance.scheduler.listener import Listener, Received, Stream
from baton.conformance.settings import ConformanceSettings
from baton.conformance.state.attempt import Attempt
from baton.conformance.state.epoch import EpochState
from baton.conformance.state.hello import check_hello, load_tokenizer
from baton.conformance.state.reports import apply_report
from baton.text import Codec
from baton.v1 import common_pb2
from baton.v1 import worker_pb2 as pb

HEARTBEAT_S = 0.1
REPORT_STEPS = 8
_POLL_S = 0.01  # for what no message announces: a new stream, an exit, a call on the source
_MAX_ARRIVALS = 4096
_MAX_TRANSCRIPT = 8  # messages


class ReportArrival(NamedTuple):
    silence_s: float  # since the report before it
    step: common_pb2.StepSample | None
    has_tokens: bool


class Session:
    def __init__(
        self, settings: ConformanceSettings, listener: Listener, launcher: Launcher | None
    ) -> None:
        self.settings = settings
        self.listener = listener
        self.launcher = launcher
        self.hello = pb.Hello()
        self.codec: Codec | None = None
        self.attempts: dict[int, Attempt] = {}
        self.epoch = EpochState(self.hello, self.attempts)
        self.stream = Stream()
        self.transcript: deque[pb.AttachRequest | pb.AttachResponse] = deque(maxlen=_MAX_TRANSCRIPT)
        self.leaving = False
        self.arrivals: list[ReportArrival] = []  # of the rule that is being checked
        # Of all rules: the steps that outlast several heartbeats.
        self.long_steps: list[ReportArrival] = []
        self.ids = itertools.count(time.time_ns() // 10**6 * 10**6 + 1)
        self._last_report_s = 0.0

    @property
    def exit_status(self) -> int | None:
        return self.launcher.status if self.launcher else None

    async def accept(self, wait_s: float) -> str | None:
        """Waits for a new stream. Returns what happened in its place, if none came."""
        deadline_s = time.monotonic() + wait_s
        while (stream := self.listener.take()) is None:
            if self.exit_status is not None:
                return f"exited with status {self.exit_status}"
            if time.monotonic() > deadline_s:
                return f"opened no stream within {wait_s:g} s"
            await asyncio.sleep(_POLL_S)
        self.stream, self.leaving = stream, False
        return None

    async def receive_hello(self) -> None:
        hello = (await self._next_of("hello", "its Hello")).hello
        check_hello(hello)
        self.hello, self.epoch = hello, EpochState(hello, self.attempts)

    async def welcome(self, report_steps: int = REPORT_STEPS) -> None:
        digest = self.hello.model.tokenizer_digest
        if digest and not self.codec:
            self.send(pb.AttachResponse(tokenizer_wanted=pb.TokenizerWanted()))
            message = await self._next_of("tokenizer", "the Tokenizer that was asked for")
            self.codec = await asyncio.to_thread(load_tokenizer, message.tokenizer, digest)
        welcome = pb.Welcome(epoch=next(self.ids), heartbeat_ms=HEARTBEAT_S * 1000)
        welcome.report_steps = self.epoch.report_steps = report_steps
        self.send(pb.AttachResponse(welcome=welcome))
        self._last_report_s = time.monotonic()

    async def reconnect(
        self, code: grpc.StatusCode = grpc.StatusCode.UNAVAILABLE, report_steps: int = REPORT_STEPS
    ) -> None:
        """Ends the epoch, and returns in the next."""
        self.stream.end(code)
        if instead := await self.accept(self.settings.patience_s):
            raise Violation(
                f"After its stream ended with {code.name}, it {instead}. Once welcomed, attach "
                "again after any ending but ALREADY_EXISTS."
            )
        await self.receive_hello()
        await self.welcome(report_steps)

    def send(self, message: pb.AttachResponse) -> None:
        self.transcript.append(message)
        self.stream.send(message)

    def order(self, *orders: pb.Order) -> None:
        self.epoch.apply_orders(orders)
        self.send(pb.AttachResponse(orders=pb.Orders(orders=orders)))

    async def until(self, condition: Callable[[], object], what: str) -> None:
        """Checks reports until the condition holds. `what` names what is waited for."""
        deadline_s = time.monotonic() + self.settings.patience_s
        while not condition():
            self._check_deadline(deadline_s, what)
            await self._receive()

    async def listen(self, duration_s: float) -> None:
        end_s = time.monotonic() + duration_s
        while time.monotonic() < end_s:
            await self._receive()

    async def _next_of(self, field: str, what: str) -> pb.AttachRequest:
        deadline_s = time.monotonic() + self.settings.patience_s
        while (received := await self._poll()) is None:
            self._check_deadline(deadline_s, what)
        self.transcript.append(received.message)
        if (found := received.message.WhichOneof("message")) != field:
            raise Violation(
                f"It sent `{found or 'nothing'}` in place of {what}. Until Welcome, send only "
                "Hello, and then the Tokenizer if it is asked for."
            )
        return received.message

    def _check_deadline(self, deadline_s: float, what: str) -> None:
        if self.stream.exhausted:
            raise Violation(f"It {self.stream.ended} while the scheduler waited for {what}.")
        if time.monotonic() > deadline_s:
            raise Violation(
                f"The scheduler waited {self.settings.patience_s:g} s in vain for {what}."
            )

    async def _poll(self) -> Received | None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_POLL_S):
                return await self.stream.inbox.get()
        return None

    async def _receive(self) -> None:
        if not (received := await self._poll()):
            return
        message, report = received.message, received.message.report
        kind = message.WhichOneof("message")
        if kind != "report" or report.ListFields():
            self.transcript.append(message)
        if kind == "leaving":
            self.leaving = True
            return
        if kind != "report":
            raise Violation(
                f"It sent `{kind or 'nothing'}` after Welcome, where only `report` and `leaving` "
                "belong. A heartbeat is a message whose `report` is set, and empty."
            )
        arrival = ReportArrival(
            received.at_s - self._last_report_s,
            report.step if report.HasField("step") else None,
            bool(report.runs or report.attempts),
        )
        self._last_report_s = received.at_s
        if len(self.arrivals) < _MAX_ARRIVALS:
            self.arrivals.append(arrival)
        if (
            report.step.duration_ms > 5 * HEARTBEAT_S * 1000
            and len(self.long_steps) < _MAX_ARRIVALS
        ):
            self.long_steps.append(arrival)
        apply_report(self.epoch, report)
