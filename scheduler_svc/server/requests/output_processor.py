"""Where a token reaches its client: each is detokenized and put on the stream of its call."""

from grpc import StatusCode

from baton.net.protocol import INT32_MAX
from baton.v1.worker_pb2 import Relayed
from scheduler_svc.core.state.entities import Request
from scheduler_svc.core.state.plan import Plan
from scheduler_svc.core.state.request import Outcome
from scheduler_svc.server.errors import LENGTH, STOP, Status, overloaded
from scheduler_svc.server.limits import HOLD_AHEAD_TOKENS, MAX_UNREAD_REPLY_BYTES
from scheduler_svc.server.requests.pending import End
from scheduler_svc.server.requests.request import Reply, ServerRequest

_UNREAD = Status(
    StatusCode.ABORTED,
    f"the client left more than {MAX_UNREAD_REPLY_BYTES:,} bytes of its reply unread, and a "
    "passthrough cannot be paused",
)
_CODES = {
    Outcome.CANCELLED: StatusCode.CANCELLED,
    Outcome.TIMED_OUT: StatusCode.DEADLINE_EXCEEDED,
    Outcome.TOO_LARGE: StatusCode.INVALID_ARGUMENT,
    Outcome.WEIGHTS_GONE: StatusCode.ABORTED,
    Outcome.CUT_OFF: StatusCode.ABORTED,
    Outcome.INVALID: StatusCode.INVALID_ARGUMENT,
    Outcome.FAILED: StatusCode.INTERNAL,
}


def process_outputs(plan: Plan, end: End) -> None:
    _send_tokens(plan.advanced, end)
    for core_request, piece in plan.relayed:
        _send_reply(core_request.payload, piece, end)
    for core_request in plan.ended:
        request: ServerRequest = core_request.payload
        core_request.payload = core_request.hash_blocks = None  # leaves no cycle for the collector
        if request.status is None:
            end(request, _status_of(core_request, request.output_tokens))


def _send_tokens(advanced: list[Request], end: End) -> None:
    """This loop runs once for every token, so the usual token costs it no call."""
    stream = None
    for core_request in advanced:
        request: ServerRequest = core_request.payload
        detokenizer = request.detokenizer
        if detokenizer is None:  # it has ended since the core took this token
            continue
        token_id = core_request.output[request.output_tokens]
        request.output_tokens += 1
        text = detokenizer.at_once.get(token_id)
        if text is None:
            text = detokenizer.push(token_id)
        if request.stream is not stream and (stream := request.stream):
            singles, most = stream.single_tokens()
        if request.streaming and request.credit and not request.texts and len(singles) < most:
            request.credit -= 1
            singles.append((request.handle, token_id, text))
        else:
            request.texts.append(text)
            request.notify()
            if len(request.texts) >= HOLD_AHEAD_TOKENS and not request.backpressured:
                request.set_backpressured(True)
        if detokenizer.stopped:
            end(request, STOP)


def _send_reply(request: ServerRequest, piece: Relayed, end: End) -> None:
    if request.status is not None:
        return
    if request.reply is None:
        request.reply = Reply(piece.reply)
    request.reply.data += piece.reply.data
    request.output_tokens = min(max(request.output_tokens, piece.output_tokens), INT32_MAX)
    request.prompt_tokens = min(piece.prompt_tokens or request.prompt_tokens, INT32_MAX)
    request.notify()
    if len(request.reply.data) > MAX_UNREAD_REPLY_BYTES:
        request.reply.data.clear()
        end(request, _UNREAD)


def _status_of(ended: Request, output_tokens: int) -> Status:
    assert ended.outcome is not None
    if ended.outcome is Outcome.FINISHED:
        # A stop token has already ended the request, but a self-paced worker need not report one.
        return LENGTH if ended.prompt_tokens + output_tokens >= ended.limit else STOP
    if ended.outcome is Outcome.OVERLOADED:
        return overloaded(ended.detail)
    quotes = ended.outcome is Outcome.INVALID  # a server's own words may
    return Status(_CODES[ended.outcome], ended.detail, quotes_prompt=quotes)
