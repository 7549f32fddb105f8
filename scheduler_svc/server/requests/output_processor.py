"""Passes new output from the core to the outboxes of its calls."""

from collections.abc import Callable

from grpc import StatusCode

from baton.v1.worker_pb2 import Relayed
from scheduler_svc.core.request import Request
from scheduler_svc.server.errors import STOP, Status
from scheduler_svc.server.limits import HOLD_AHEAD_TOKENS, MAX_UNREAD_REPLY_BYTES
from scheduler_svc.server.requests.output_queue import Reply
from scheduler_svc.server.requests.request import ServerRequest

End = Callable[[ServerRequest, Status], None]

_INT32_MAX = 2**31 - 1
_UNREAD = Status(
    StatusCode.ABORTED,
    f"the client left more than {MAX_UNREAD_REPLY_BYTES:,} bytes of its reply unread, and a "
    "passthrough cannot be paused",
)


def tokens(advanced: list[Request], end: End) -> None:
    """This loop runs once for every token, so the usual token costs it no call."""
    outbox = None
    for core_request in advanced:
        request: ServerRequest = core_request.payload
        detokenizer = request.detokenizer
        if detokenizer is None:  # it has ended since the core took this token
            continue
        token_id = core_request.output[request.output_tokens]
        request.output_tokens += 1
        text = detokenizer.at_once.get(token_id)
        if text is None:
            text = detokenizer.say(token_id)
        if request.outbox is not outbox:
            outbox = request.outbox
            singles, most = outbox.open_singles()
        if request.plain and request.credit and not request.texts and len(singles) < most:
            request.credit -= 1
            singles.append((request.handle, token_id, text))
        else:
            request.texts.append(text)
            outbox.touch(request)
            if len(request.texts) >= HOLD_AHEAD_TOKENS and not request.held and request.model:
                request.model.set_held(request, True)
        if detokenizer.stopped:
            end(request, STOP)


def reply(request: ServerRequest, piece: Relayed, end: End) -> None:
    if request.status is not None:
        return
    if request.reply is None:
        request.reply = Reply(piece.reply)
    request.reply.data += piece.reply.data
    request.output_tokens = min(max(request.output_tokens, piece.output_tokens), _INT32_MAX)
    request.prompt_tokens = min(piece.prompt_tokens or request.prompt_tokens, _INT32_MAX)
    request.outbox.touch(request)
    if len(request.reply.data) > MAX_UNREAD_REPLY_BYTES:
        request.reply.data.clear()
        end(request, _UNREAD)
