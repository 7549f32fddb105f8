"""What one call has yet to send to its client, packed into as few messages as possible."""

import asyncio
from collections.abc import Iterable
from itertools import islice

from baton.v1.common_pb2 import Logprobs
from baton.v1.scheduler_pb2 import GenerateManyResponse, Usage
from scheduler_svc.server.errors import Status, printable
from scheduler_svc.server.limits import HOLD_AHEAD_TOKENS, MAX_UNREAD_UPDATES
from scheduler_svc.server.requests.request import UNLIMITED, ServerRequest, SingleToken

# These keep a message small, and the time to pack it short.
_MESSAGE_REQUESTS = 1024
_MESSAGE_UNITS = 2**18  # tokens and characters


class ResponseStream:
    def __init__(self, method: str) -> None:
        self.method = method
        self.requests: dict[int, ServerRequest] = {}  # by handle, until their end has been sent
        self.status: Status | None = None  # of the whole call
        self._changed: dict[ServerRequest, None] = {}
        self._singles: list[SingleToken] = []
        self._more_to_come = True
        self._wake = asyncio.Event()
        self._packed = asyncio.Event()

    def notify(self, request: ServerRequest) -> None:
        if not self._changed:
            self._wake.set()
        self._changed[request] = None

    def single_tokens(self) -> tuple[list[SingleToken], int]:
        """They go first in the next message. Past the length the client is behind, and each
        request keeps its own tokens, so that they are merged and it can be paused.
        """
        self._wake.set()
        return self._singles, 2 * len(self.requests)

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
        self._singles.clear()

    async def wait_for_room(self) -> None:
        """Holds back a client that sends and does not read, so that its refusals cannot pile up."""
        while len(self._changed) > MAX_UNREAD_UPDATES:
            self._packed.clear()
            await self._packed.wait()

    async def next_message(self) -> GenerateManyResponse | None:
        """Waits for something to send. None: the call is over."""
        while True:
            while self._changed or self._singles:
                message = self._pack()
                if message.handles or message.accepted or message.extras or message.ended:
                    return message
            if self.status or not (self.requests or self._more_to_come):
                return None
            self._wake.clear()
            await self._wake.wait()

    def _pack(self) -> GenerateManyResponse:
        message = GenerateManyResponse()
        if self._singles:
            handles, token_ids, texts = zip(*self._singles, strict=True)
            self._singles.clear()
            message.handles.extend(handles)
            message.token_counts.extend([1] * len(handles))
            message.token_ids.extend(token_ids)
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
        if count or text:
            message.handles.append(request.handle)
            message.token_counts.append(count)
            message.token_ids.extend(output[start : start + count])
            message.texts.append(text)
        del unsent[:count]
        request.credit -= count
        if not request.began:
            _announce(request, message, count)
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
        _announce(request, message, 0)
        reply, size = request.reply, 0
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
        usage = Usage(prompt_tokens=request.prompt_tokens, output_tokens=request.output_tokens)
        if core_request := request.core_request:
            usage.cached_tokens = core_request.cached_tokens
            usage.preemptions = core_request.preemptions
        message.ended.add(
            handle=request.handle,
            code=status.code.value[0],
            message=printable(status.message),
            finish_reason=status.finish_reason,
            usage=usage,
            retry_after_ms=status.retry_after_ms,
            trace_id=request.trace.trace_hex,
        )


def _announce(request: ServerRequest, message: GenerateManyResponse, count: int) -> None:
    if request.accepted and not request.announced:
        request.announced = True
        message.accepted.add(
            handle=request.handle,
            request_id=request.params.request_id,
            trace_id=request.trace.trace_hex,
            seed=request.params.seed,
        )
    if count and request.core_request is not None:
        request.began = True
        request.streaming = request.status is None and request.logprobs is None
        message.began.add(handle=request.handle, weights=request.core_request.weights)
