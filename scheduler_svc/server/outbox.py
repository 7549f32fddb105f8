"""What one call has yet to tell its client, packed into as few messages as its reading allows."""

import asyncio
from collections.abc import Iterable, Sequence
from itertools import islice

from baton.v1.common_pb2 import Logprobs
from baton.v1.scheduler_pb2 import GenerateManyResponse
from scheduler_svc.server.errors import Ending, printable
from scheduler_svc.server.job import UNLIMITED, Job
from scheduler_svc.server.limits import HOLD_AHEAD_TOKENS, MAX_UNREAD_NEWS
from scheduler_svc.server.reply import Reply

# These keep a message small, and the time to pack it short.
_MESSAGE_JOBS = 1024
_MESSAGE_UNITS = 2**18  # tokens and characters

Single = tuple[int, int, str]  # a handle, a token and its text


class Outbox:
    def __init__(self, method: str) -> None:
        self.method = method
        self.jobs: dict[int, Job] = {}  # by handle, until the client has been told of the end
        self.ending: Ending | None = None  # of the whole call
        self._changed: dict[Job, None] = {}
        self._singles: list[Single] = []
        self._more_to_come = True
        self._wake = asyncio.Event()
        self._packed = asyncio.Event()

    def touch(self, job: Job) -> None:
        """Notes that the job has news."""
        if not self._changed:
            self._wake.set()
        self._changed[job] = None

    def open_singles(self) -> tuple[list[Single], int]:
        """A list for tokens whose jobs have nothing else to say, and how long it may get.

        They go first in the next message. Past that length the reader is behind, and each job
        keeps its own tokens, so that they are merged and it can be paused.
        """
        self._wake.set()
        return self._singles, 2 * len(self.jobs)

    def add_credit(self, job: Job, tokens: int) -> None:
        job.credit += tokens
        if job.has_unsent:
            self.touch(job)

    def no_more_commands(self) -> None:
        """No credit can come now, so none is needed."""
        self._more_to_come = False
        for job in self.jobs.values():
            self.add_credit(job, UNLIMITED)
        self._wake.set()

    def close(self, ending: Ending) -> None:
        """Ends the call, after the news that can be sent."""
        self.ending = self.ending or ending
        self._wake.set()

    def clear(self) -> None:
        self.jobs.clear()
        self._changed.clear()
        self._singles.clear()

    async def room(self) -> None:
        """Holds back a client that sends and does not read, so that its refusals cannot pile up."""
        while len(self._changed) > MAX_UNREAD_NEWS:
            self._packed.clear()
            await self._packed.wait()

    async def next_message(self) -> GenerateManyResponse | None:
        """Waits for news. None: the call is over."""
        while True:
            while self._changed or self._singles:
                message = self._pack()
                if message.handles or message.accepted or message.extras or message.ended:
                    return message
            if self.ending or not (self.jobs or self._more_to_come):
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
        for job in self._next_jobs():
            if room <= 0:
                self._changed[job] = None
            elif job.reply is not None:
                room -= self._take_reply(job, job.reply, message)
            else:
                new_ids, text = self._take_news(job, message)
                if new_ids or text:
                    room -= len(new_ids) * _units_a_token(job) + len(text)
                    message.handles.append(job.handle)
                    message.token_counts.append(len(new_ids))
                    message.token_ids.extend(new_ids)
                    message.texts.append(text)
        self._packed.set()
        return message

    def _next_jobs(self) -> Iterable[Job]:
        changed = self._changed
        if len(changed) <= _MESSAGE_JOBS:
            self._changed = {}
            return changed
        jobs = list(islice(changed, _MESSAGE_JOBS))
        for job in jobs:
            del changed[job]
        return jobs

    def _take_news(self, job: Job, message: GenerateManyResponse) -> tuple[Sequence[int], str]:
        """Returns the output that its credit allows, and puts its other news in the message."""
        unsent = job.texts
        count, start = min(len(unsent), job.credit), job.output_tokens - len(unsent)
        token_ids = job.request.output[start : start + count] if job.request else ()
        text, job.loose_text = job.loose_text + "".join(unsent[:count]), ""
        del unsent[:count]
        job.credit -= count
        if not job.began:
            _open(job, message, count)
        if job.logprobs and count:
            entries = [job.logprobs.pop(position) for position in range(start, start + count)]
            message.extras.add(handle=job.handle, logprobs=map(Logprobs.FromString, entries))
        if job.ending is not None:
            self._end(job, job.ending, message)
        elif job.held and job.model and len(unsent) <= HOLD_AHEAD_TOKENS // 2:
            job.model.set_held(job, False)
        return token_ids, text

    def _take_reply(self, job: Job, reply: Reply, message: GenerateManyResponse) -> int:
        _open(job, message, 0)
        size = 0
        if reply and job.credit:
            job.credit -= 1
            size = reply.take(message.extras.add(handle=job.handle).reply)
        if reply and job.credit:
            self._changed[job] = None
        elif job.ending is not None:
            self._end(job, job.ending, message)
        return size

    def _end(self, job: Job, ending: Ending, message: GenerateManyResponse) -> None:
        if job.has_unsent and ending.finish_reason:
            return  # a result waits for the credit to send all of it, and an error does not
        del self.jobs[job.handle]
        message.ended.add(
            handle=job.handle,
            code=ending.code.value[0],
            message=printable(ending.message),
            finish_reason=ending.finish_reason,
            usage=job.usage(),
            retry_after_ms=ending.retry_after_ms,
            trace_id=job.trace.trace_hex,
        )


def _units_a_token(job: Job) -> int:
    return 1 if job.ask.logprobs is None else 16 * (1 + job.ask.logprobs)


def _open(job: Job, message: GenerateManyResponse, count: int) -> None:
    if job.accepted and not job.announced:
        job.announced = True
        message.accepted.add(
            handle=job.handle,
            request_id=job.ask.request_id,
            trace_id=job.trace.trace_hex,
            seed=job.ask.seed,
        )
    if count and job.request is not None:
        job.began = True
        job.plain = job.ending is None and job.logprobs is None
        message.began.add(handle=job.handle, weights=job.request.weights)
