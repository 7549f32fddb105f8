"""One Generate or GenerateMany call: its commands, and its requests once it ends."""

import asyncio
import logging
from array import array
from collections.abc import Iterator
from math import inf
from time import monotonic

from grpc import StatusCode

from baton.v1 import scheduler_pb2
from scheduler_svc.server import checks, limits
from scheduler_svc.server.auth.access import Access
from scheduler_svc.server.errors import (
    CANCELLED,
    STOP,
    STOPPING,
    TIMED_OUT,
    Refusal,
    Status,
    invalid,
    overloaded,
)
from scheduler_svc.server.rates.groups import Group, find_groups
from scheduler_svc.server.requests.manager import RequestManager
from scheduler_svc.server.requests.params import RequestParams
from scheduler_svc.server.requests.request import UNLIMITED, ServerRequest
from scheduler_svc.server.rpc import validation
from scheduler_svc.server.rpc.handlers import Context, bearer_key, read
from scheduler_svc.server.rpc.responses import ResponseStream
from scheduler_svc.server.usage.meter import Meter

log = logging.getLogger(__name__)

_SLICE_S = 0.003  # of a big message, before everything else on the loop gets a turn
_GONE = CANCELLED._replace(message="the client went away")
_BROKEN = Status(StatusCode.INTERNAL, "the scheduler could not apply a command")


class Call:
    def __init__(
        self, method: str, context: Context, manager: RequestManager, access: Access, meter: Meter
    ) -> None:
        self.stream = ResponseStream(method, meter)
        self._meter = meter
        self._manager = manager
        self._access = access
        self._context = context
        self._key = bearer_key(context)  # checked for each request, as it may be revoked meanwhile
        metadata = dict(context.invocation_metadata() or ())
        self._trace = (str(metadata.get("traceparent", "")), str(metadata.get("tracestate", "")))
        # gRPC enforces the deadline, but reports it as a cancel. The client's own comes a little
        # before ours, by the time on the wire and the rounding of the header.
        timeout_s = context.time_remaining()
        self._late_s = inf if timeout_s is None else monotonic() + timeout_s * 0.99 - 0.05

    def start(self, start: scheduler_pb2.Start, group: Group | None = None) -> None:
        """Raises Refusal if the whole call must end. One request's refusal goes on the stream."""
        if start.handle in self.stream.requests:
            raise invalid(f"handle {start.handle} is live; give each request its own")
        parent = (start.traceparent, start.tracestate) if start.traceparent else self._trace
        trace, params = self._manager.observer.begin(*parent), validation.salvage(start.request)
        request = ServerRequest(start.handle, self.stream, trace, monotonic(), params)
        request.has_key, request.group = bool(self._access.keyring), group
        request.credit = start.credit_tokens or UNLIMITED
        self.stream.requests[request.handle] = request
        try:
            self._authorize(start, params)
            self._parse(start, request)
            self._manager.add(request)
        except Refusal as refused:
            self._manager.end(request, refused.status)

    async def read_commands(self) -> None:
        """Applies the client's commands until it has sent its last."""
        kind = scheduler_pb2.GenerateManyRequest
        try:
            while (commands := await read(self._context, kind)) is not None:
                pause_at_s = monotonic() + _SLICE_S
                for _ in self._apply(commands):
                    if monotonic() >= pause_at_s:
                        await asyncio.sleep(0)
                        await self.stream.wait_for_room()
                        pause_at_s = monotonic() + _SLICE_S
                del commands  # it may be large, and the next may be long in coming
                await self.stream.wait_for_room()
        except Refusal as refused:
            self.stream.close(refused.status)
        except Exception:
            log.exception("could not apply a call's commands")
            self.stream.close(_BROKEN)
        else:
            self.stream.no_more_commands()

    async def abort(self) -> None:
        """Ends whatever is still open."""
        status = self.stream.status or (TIMED_OUT if monotonic() >= self._late_s else _GONE)
        pause_at_s = monotonic() + _SLICE_S
        # The newest first, or the core would start waiting requests in the room of the oldest.
        while self.stream.requests:
            self._manager.cut_off(request := self.stream.requests.popitem()[1], status)
            self._meter.charge(request)
            if monotonic() >= pause_at_s:
                await asyncio.sleep(0)
                pause_at_s = monotonic() + _SLICE_S
        for handle in list(self.stream.recent):
            self._meter.doubt(self.stream.recent, handle)
        self.stream.clear()

    def _apply(self, commands: scheduler_pb2.GenerateManyRequest) -> Iterator[None]:
        """Yields after each command."""
        groups = find_groups(commands.starts) if self._manager.rate_limiter.accounts else {}
        for start in commands.starts:
            self.start(start, groups.get(start.handle) if groups else None)
            yield
        for credit in commands.credits:
            if request := self.stream.requests.get(credit.handle):
                self.stream.add_credit(request, credit.tokens)
            yield
        for handle in commands.cancels:
            self._cancel(handle)
            yield
        for finish in commands.finishes:
            self._finish(finish)
            yield

    def _finish(self, finish: scheduler_pb2.Finish) -> None:
        request = self.stream.requests.get(finish.handle)
        if request and request.params.front_end:
            self._manager.rate_limiter.charge_output(request)  # before the caller's word counts
            request.cut_short(finish.output_tokens)
            self._manager.end(request, STOP)
            request.status = STOP  # even if it had ended otherwise, past the front end's end
            request.notify()

    def _cancel(self, handle: int) -> None:
        request = self.stream.requests.get(handle)
        if request is None:
            self._meter.doubt(self.stream.recent, handle)
            return
        self._manager.end(request, CANCELLED)
        finished = request.status and request.status.finish_reason
        if finished and (len(request.texts) > request.credit or request.reply):
            # It is complete, but its client does not know, and will send no more credit.
            request.status = CANCELLED
            request.notify()

    def _authorize(self, start: scheduler_pb2.Start, params: RequestParams) -> None:
        """A request that is refused only for its priority or batch still gets its tenant."""
        key, tenant = start.api_key or self._key, start.request.tenant
        priority = start.request.priority if start.request.HasField("priority") else None
        try:
            granted = self._access.authorize(key, tenant, priority, start.request.batch_id)
            params.tenant, params.priority = granted
        except Refusal:
            params.tenant = self._access.authorize(key, tenant).tenant
            raise

    def _parse(self, start: scheduler_pb2.Start, request: ServerRequest) -> None:
        if self._manager.stopping:
            raise Refusal(STOPPING)
        if len(self.stream.requests) > (most := limits.MAX_OPEN_REQUESTS):
            raise Refusal(overloaded(f"the call has {most:,} open requests, which is the limit"))
        checks.number("timeout_ms", start.timeout_ms, 0, limits.MAX_DURATION_MS)
        tenant, priority = request.params.tenant, request.params.priority
        request.params, request.prompt = validation.parse(start.request, tenant, priority)
        if request.params.front_end and isinstance(request.prompt, array):
            request.prompt_tokens = len(request.prompt)  # a Finish may come before it is queued
        if start.timeout_ms:
            request.deadline_s = request.arrival_s + start.timeout_ms / 1000
        if resume := request.params.resume:
            request.output_tokens = request.resumed_tokens = len(resume.token_ids)
