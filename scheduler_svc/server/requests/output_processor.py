"""Where a token reaches its client. A front end gets it packed, and anyone else with its text."""

from array import array

from grpc import StatusCode

from baton.decode_runs import split
from baton.net.protocol import INT32_MAX
from baton.v1.worker_pb2 import Relayed
from scheduler_svc.core.state.entities import Request
from scheduler_svc.core.state.plan import Advance, Plan
from scheduler_svc.core.state.request import Outcome
from scheduler_svc.server.errors import LENGTH, STOP, Status, overloaded
from scheduler_svc.server.limits import HOLD_AHEAD_TOKENS, MAX_UNREAD_REPLY_BYTES
from scheduler_svc.server.requests.pending import End
from scheduler_svc.server.requests.request import Outbox, OutputStream, ServerRequest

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


def keep_reply_tokens(plan: Plan) -> None:
    """Before the plan's orders, one of which may resume a reply from these tokens."""
    for core_request, piece in plan.relayed:
        if (reply := core_request.payload.reply).resumable:
            reply.token_ids.extend(piece.reply.token_ids)


def process_outputs(plan: Plan, end: End) -> None:
    for advance in plan.advanced:
        _send_tokens(advance, end)
    for core_request, piece in plan.relayed:
        _send_reply(core_request.payload, piece, end)
    for core_request in plan.ended:
        request: ServerRequest = core_request.payload
        core_request.payload = core_request.hash_blocks = None  # leaves no cycle for the collector
        if request.status is None:
            end(request, _status_of(core_request, request.output_tokens))


def _send_tokens(advance: Advance, end: End) -> None:
    """This loop runs for each sequence of each report, so the usual one costs it few calls."""
    core_requests, count, token_ids = advance
    seen = set(token_ids)
    outboxes: dict[OutputStream | None, Outbox | None] = {None: None}
    for core_request, piece in zip(core_requests, split(token_ids, count), strict=True):
        request: ServerRequest = core_request.payload
        detokenizer = request.detokenizer
        if detokenizer is None:  # it has ended since the core took these tokens
            continue
        if (stream := request.stream) and stream not in outboxes:
            outboxes[stream] = stream.open_outbox(count)
        outbox = outboxes[stream]
        usual = request.streaming and request.credit >= count and not request.texts
        stop_ids = detokenizer.stop_ids
        stops = not stop_ids.isdisjoint(seen) and not stop_ids.isdisjoint(array("i", piece))
        if stops or not (usual and outbox):
            _queue_tokens(request, array("i", piece), end)
            continue
        if request.params.front_end:
            run = outbox.runs[-1]
            run.handles.append(request.handle)
            run.pieces.append(piece)
        else:
            new_ids = array("i", piece)
            try:
                text = "".join([detokenizer.at_once[token_id] for token_id in new_ids])
            except KeyError:
                _queue_tokens(request, new_ids, end)
                continue
            outbox.texts.append((request.handle, new_ids, text))
        outbox.entries += 1
        request.credit -= count
        request.output_tokens += count


def _queue_tokens(request: ServerRequest, token_ids: "array[int]", end: End) -> None:
    """For tokens that may end the answer, or may have to wait."""
    detokenizer = request.detokenizer
    assert detokenizer is not None
    for token_id in token_ids:
        text = detokenizer.at_once.get(token_id)
        request.texts.append(detokenizer.push(token_id) if text is None else text)
        request.output_tokens += 1
        if detokenizer.stopped:
            end(request, STOP)
            return
    request.notify()
    if len(request.texts) >= HOLD_AHEAD_TOKENS and not request.backpressured:
        request.set_backpressured(True)


def _send_reply(request: ServerRequest, piece: Relayed, end: End) -> None:
    if request.status is not None or (reply := request.reply) is None:
        return
    reply.add(piece.reply)
    reply.prompt_is_counted |= piece.prompt_tokens > 0
    request.output_tokens = min(max(request.output_tokens, piece.output_tokens), INT32_MAX)
    request.prompt_tokens = min(piece.prompt_tokens or request.prompt_tokens, INT32_MAX)
    request.notify()
    if reply.unsent_bytes > MAX_UNREAD_REPLY_BYTES:
        reply.drop_unsent()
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
