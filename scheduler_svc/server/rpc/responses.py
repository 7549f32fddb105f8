"""What one call has yet to send to its client, packed into as few messages as possible."""

import asyncio
from collections.abc import Iterable
from itertools import chain, islice

from baton.net.protocol import printable
from baton.v1.common_pb2 import Logprobs
from baton.v1.scheduler_pb2 import GenerateManyResponse, Usage
from scheduler_svc.server.errors import Status
from scheduler_svc.server.limits import HOLD_AHEAD_TOKENS, MAX_UNREAD_UPDATES
from scheduler_svc.server.requests.request import UNLIMITED, Outbox, ServerRequest, TokenRun
from scheduler_svc.server.usage.meter import Meter, RecentAnswers

# These keep a message small, and the time to pack it short.
_MESSAGE_REQUESTS = 1024
_MESSAGE_UNITS = 2**18  # tokens and characters
_PARTS = ("runs", "handles", "accepted", "extras", "ended")
_OUTBOX_REPORTS = 4
_OUTBOX_ENTRIES = 2**16


class ResponseStream:
    def __init__(self, method: str, meter: Meter) -> None:
        self.method = method
        self.recent: RecentAnswers = {}
        self._meter = meter
        self.requests: dict[int, ServerRequest] = {}  # by handle, until their end has been sent
        self.status: Status | None = None  # of the whole call
        self._changed: dict[ServerRequest, None] = {}
        self._outbox = Outbox()
        self._more_to_come = True
        self._wake = asyncio.Event()
        self._packed = asyncio.Event()

    def notify(self, request: ServerRequest) -> None:
        if not self._changed:
            self._wake.set()
        self._changed[request] = None

    def ended(self, request: ServerRequest) -> None:
        self._meter.ended(request)

    def open_outbox(self, tokens_each: int) -> Outbox | None:
        """It goes first in the next message. Once the client is a few reports behind, each request
        keeps its own tokens, so that they are merged and it can be paused.
        """
        self._wake.set()
        outbox = self._outbox
        if outbox.entries > min(_OUTBOX_REPORTS * len(self.requests), _OUTBOX_ENTRIES):
            return None
        if outbox.runs and not outbox.runs[-1].handles:
            outbox.runs.pop()
        if not outbox.runs or outbox.runs[-1].tokens_each != tokens_each:
            outbox.runs.append(TokenRun(tokens_each, [], []))
        return outbox

    def add_credit(self, request: ServerRequest, tokens: int) -> None:
        request.credit += tokens
        if request.has_unsent:
            self.notify(request)

    def no_more_commands(self) -> None:
        """No credit can come now, so none is needed."""
        self._more_to_come = False
        for request in self.requests.values():
            self.add_credit(request, UNLIMITED)
        self._wake.set()

    def close(self, status: Status) -> None:
        """Ends the call, after what can be sent."""
        self.status = self.status or status
        self._wake.set()

    def clear(self) -> None:
        self.requests.clear()
        self._changed.clear()
        self._outbox = Outbox()

    async def wait_for_room(self) -> None:
        """Holds back a client that sends and does not read, so that its refusals cannot pile up."""
        while len(self._changed) > MAX_UNREAD_UPDATES:
            self._packed.clear()
            await self._packed.wait()

    async def next_message(self) -> GenerateManyResponse | None:
        """Waits for something to send. None: the call is over."""
        while True:
            while self._changed or self._outbox.entries:
                message = self._pack()
                if any(getattr(message, part) for part in _PARTS):
                    return message
            if self.status or not (self.requests or self._more_to_come):
                return None
            self._wake.clear()
            await self._wake.wait()

    def _pack(self) -> GenerateManyResponse:
        message = GenerateManyResponse()
        outbox, self._outbox = self._outbox, Outbox()
        for count, handles, pieces in outbox.runs:
            if handles:
                message.runs.add(handles=handles, tokens_each=count, token_ids=b"".join(pieces))
        if outbox.texts:
            text_handles, token_ids, texts = zip(*outbox.texts, strict=True)
            message.handles.extend(text_handles)
            message.token_counts.extend(map(len, token_ids))
            message.token_ids.extend(chain.from_iterable(token_ids))
            message.texts.extend(texts)
        room = _MESSAGE_UNITS
        for request in self._next_requests():
            if room <= 0:
                self._changed[request] = None
            elif request.reply is not None:
                room -= self._take_reply(request, message)
            else:
                room -= self._take_tokens(request, message)
        self._packed.set()
        return message

    def _next_requests(self) -> Iterable[ServerRequest]:
        changed = self._changed
        if len(changed) <= _MESSAGE_REQUESTS:
            self._changed = {}
            return changed
        requests = list(islice(changed, _MESSAGE_REQUESTS))
        for request in requests:
            del changed[request]
        return requests

    def _take_tokens(self, request: ServerRequest, message: GenerateManyResponse) -> int:
        """Adds the output that its credit allows, and its other updates. Returns the size."""
        unsent, output = request.texts, request.core_request.output if request.core_request else ()
        count, start = min(len(unsent), request.credit), request.output_tokens - len(unsent)
        text, request.late_text = request.late_text + "".join(unsent[:count]), ""
        has_parts = False
        if request.parser:
            last = count == len(unsent) and bool(request.status and request.status.finish_reason)
            text, reasoning, calls = request.parser.take(text, last)
            if has_parts := bool(reasoning or calls):
                message.extras.add(handle=request.handle, reasoning=reasoning, tool_calls=calls)
        if count or text or has_parts:
            message.handles.append(request.handle)
            message.token_counts.append(count)
            message.token_ids.extend(output[start : start + count])
            message.texts.append(text)
        del unsent[:count]
        request.credit -= count
        if not request.began:
            _announce(request, message, count > 0)
        if request.logprobs and count:
            entries = [request.logprobs.pop(position) for position in range(start, start + count)]
            message.extras.add(handle=request.handle, logprobs=map(Logprobs.FromString, entries))
        if request.status is not None:
            self._end(request, request.status, message)
        elif request.backpressured and len(unsent) <= HOLD_AHEAD_TOKENS // 2:
            request.set_backpressured(False)
        top = request.params.logprobs
        return count * (1 if top is None else 16 * (1 + top)) + len(text)

    def _take_reply(self, request: ServerRequest, message: GenerateManyResponse) -> int:
        reply, size = request.reply, 0
        _announce(request, message, bool(reply and reply.token_ids and not request.began))
        if reply and request.credit:
            request.credit -= 1
            size = reply.take(message.extras.add(handle=request.handle).reply)
        if reply and request.credit:
            self._changed[request] = None
        elif request.status is not None:
            self._end(request, request.status, message)
        return size

    def _end(self, request: ServerRequest, status: Status, message: GenerateManyResponse) -> None:
        if request.has_unsent and status.finish_reason:
            return  # a result waits for the credit to send all of it, and an error does not
        del self.requests[request.handle]
        self._meter.charge(request, self.recent)
        usage = Usage(prompt_tokens=request.prompt_tokens, output_tokens=request.output_tokens)
        if core_request := request.core_request:
            usage.cached_tokens = request.cached_tokens
            usage.preemptions = core_request.preemptions
        ended = message.ended.add(
            handle=request.handle,
            code=status.code.value[0],
            message=printable(status.message),
            finish_reason=status.finish_reason,
            usage=usage,
            retry_after_ms=status.retry_after_ms,
            trace_id=request.trace.trace_hex,
        )
        if status.rate_limits:
            ended.rate_limits.CopyFrom(status.rate_limits)


def _announce(request: ServerRequest, message: GenerateManyResponse, begins: bool) -> None:
    if request.accepted and not request.announced:
        request.announced = True
        accepted = message.accepted.add(
            handle=request.handle,
            request_id=request.params.request_id,
            trace_id=request.trace.trace_hex,
            seed=request.params.seed,
        )
        if request.charge and request.charge.rate_limits:
            accepted.rate_limits.CopyFrom(request.charge.rate_limits)
    if begins and request.core_request is not None:
        request.began = True
        is_plain = request.logprobs is None and request.parser is None and not request.params.stop
        request.streaming = request.status is None and is_plain
        message.began.add(handle=request.handle, weights=request.core_request.weights)
