"""One Generate or GenerateMany call: its commands, and its requests once it ends."""

import asyncio
from collections.abc import Iterator
from math import inf
from time import monotonic

from baton.v1 import scheduler_pb2
from scheduler_svc.server.auth.access import bearer_key
from scheduler_svc.server.errors import CANCELLED, TIMED_OUT, Context, Refusal, invalid
from scheduler_svc.server.requests.manager import RequestManager
from scheduler_svc.server.rpc.handlers import read
from scheduler_svc.server.rpc.responses import Outbox

_SLICE_S = 0.003  # of a big message, before everything else on the loop gets a turn
_GONE = CANCELLED._replace(message="the client went away")


class Call:
    def __init__(self, method: str, manager: RequestManager, context: Context) -> None:
        self.outbox = Outbox(method)
        self._manager = manager
        self._context = context
        self._key = bearer_key(
            context
        )  # looked up for each request, as it may be revoked meanwhile
        metadata = dict(context.invocation_metadata() or ())
        self._trace = (str(metadata.get("traceparent", "")), str(metadata.get("tracestate", "")))
        # gRPC enforces the deadline, but reports it as a cancel. The client's own comes a little
        # before ours, by the time on the wire and the rounding of the header.
        timeout_s = context.time_remaining()
        self._late_s = inf if timeout_s is None else monotonic() + timeout_s * 0.99 - 0.05

    def start(self, start: scheduler_pb2.Start) -> None:
        """Raises Refusal if the whole call must end."""
        if start.handle in self.outbox.requests:
            raise invalid(f"handle {start.handle} is live; give each request its own")
        self._manager.start(self.outbox, start, start.api_key or self._key, self._trace)

    async def obey(self) -> None:
        """Applies the client's commands until it has sent its last."""
        kind = scheduler_pb2.GenerateManyRequest
        try:
            while (commands := await read(self._context, kind)) is not None:
                pause_at_s = monotonic() + _SLICE_S
                for _ in self._apply(commands):
                    if monotonic() >= pause_at_s:
                        await asyncio.sleep(0)
                        await self.outbox.room()
                        pause_at_s = monotonic() + _SLICE_S
                del commands  # it may be large, and the next may be long in coming
                await self.outbox.room()
        except Refusal as refused:
            self.outbox.close(refused.status)
        else:
            self.outbox.no_more_commands()

    async def abandon(self) -> None:
        """Ends whatever is still open."""
        status = self.outbox.status or (TIMED_OUT if monotonic() >= self._late_s else _GONE)
        pause_at_s = monotonic() + _SLICE_S
        # The newest first, or the core would start waiting requests in the room of the oldest.
        while self.outbox.requests:
            self._manager.end(self.outbox.requests.popitem()[1], status)
            if monotonic() >= pause_at_s:
                await asyncio.sleep(0)
                pause_at_s = monotonic() + _SLICE_S
        self.outbox.clear()

    def _apply(self, commands: scheduler_pb2.GenerateManyRequest) -> Iterator[None]:
        """Yields after each command."""
        for start in commands.starts:
            self.start(start)
            yield
        for credit in commands.credits:
            if request := self.outbox.requests.get(credit.handle):
                self.outbox.add_credit(request, credit.tokens)
            yield
        for handle in commands.cancels:
            self._cancel(handle)
            yield

    def _cancel(self, handle: int) -> None:
        request = self.outbox.requests.get(handle)
        if request is None:
            return
        self._manager.end(request, CANCELLED)
        if (
            request.status
            and request.status.finish_reason
            and (len(request.texts) > request.credit or request.reply)
        ):
            # It is complete, but its client does not know, and will send no more credit.
            request.status = CANCELLED
            self.outbox.touch(request)
