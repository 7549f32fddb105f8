"""Passes new output from the core to the outboxes of its calls."""

from collections.abc import Callable

from grpc import StatusCode

from baton.v1.worker_pb2 import Relayed
from scheduler_svc.core.request import Request
from scheduler_svc.server.errors import STOP, Ending
from scheduler_svc.server.job import Job
from scheduler_svc.server.limits import HOLD_AHEAD_TOKENS, MAX_UNREAD_REPLY_BYTES
from scheduler_svc.server.reply import Reply

End = Callable[[Job, Ending], None]

_INT32_MAX = 2**31 - 1
_UNREAD = Ending(
    StatusCode.ABORTED,
    f"the client left more than {MAX_UNREAD_REPLY_BYTES:,} bytes of its reply unread, and a "
    "passthrough cannot be paused",
)


def tokens(advanced: list[Request], end: End) -> None:
    """This loop runs once for every token, so the usual token costs it no call."""
    outbox = None
    for request in advanced:
        job: Job = request.payload
        voice = job.voice
        if voice is None:  # it has ended since the core took this token
            continue
        token_id = request.output[job.output_tokens]
        job.output_tokens += 1
        text = voice.at_once.get(token_id)
        if text is None:
            text = voice.say(token_id)
        if job.outbox is not outbox:
            outbox = job.outbox
            singles, most = outbox.open_singles()
        if job.plain and job.credit and not job.texts and len(singles) < most:
            job.credit -= 1
            singles.append((job.handle, token_id, text))
        else:
            job.texts.append(text)
            outbox.touch(job)
            if len(job.texts) >= HOLD_AHEAD_TOKENS and not job.held and job.model:
                job.model.set_held(job, True)
        if voice.stopped:
            end(job, STOP)


def reply(job: Job, piece: Relayed, end: End) -> None:
    if job.ending is not None:
        return
    if job.reply is None:
        job.reply = Reply(piece.reply)
    job.reply.data += piece.reply.data
    job.output_tokens = min(max(job.output_tokens, piece.output_tokens), _INT32_MAX)
    job.prompt_tokens = min(piece.prompt_tokens or job.prompt_tokens, _INT32_MAX)
    job.outbox.touch(job)
    if len(job.reply.data) > MAX_UNREAD_REPLY_BYTES:
        job.reply.data.clear()
        end(job, _UNREAD)
