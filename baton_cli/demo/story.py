"""Background answers fill every slot, an urgent question cuts in, and its victim resumes."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import grpc

from baton.client import Answer, AsyncClient, AsyncStream, BatonError

BACKGROUND = {
    "story": "Write a long story about a lighthouse keeper.",
    "essay": "Write a long essay on the history of the bicycle.",
    "recipe": "Explain in detail how to bake bread.",
}
URGENT = "What is the capital of France?"
BACKGROUND_PRIORITY = 10

_BACKGROUND_S = 5.0  # how long an answer would take alone, whatever the machine's speed
_BACKGROUND_TOKENS = (64, 400)
_URGENT_TOKENS = 24
_WARM_UP_TOKENS = 8
_WATCH_S = 0.03
_RUNNING = "decoding"


@dataclass
class Job:
    """One request, as the screen shows it."""

    name: str
    prompt: str
    priority: int
    max_tokens: int
    state: str = "sent"
    tokens: int = 0
    text: str = ""
    first_token_s: float = 0.0
    total_s: float = 0.0
    yielded: bool = False
    answer: Answer | None = None


@dataclass
class Story:
    client: AsyncClient
    tell: Callable[[str], None]
    jobs: list[Job] = field(default_factory=list)
    _chat: bool = True

    async def play(self) -> list[tuple[Job, Answer]]:
        """Returns each job that was preempted, with the answer that it gets when run alone."""
        length = await self._background_length()
        background = [Job(name, p, BACKGROUND_PRIORITY, length) for name, p in BACKGROUND.items()]
        self.jobs += background
        self.tell(f"{len(background)} requests of priority {BACKGROUND_PRIORITY} take every slot.")
        await asyncio.gather(
            *map(self._follow, background), self._cut_in(background, length // 4), self._watch()
        )
        victims = [job for job in background if job.answer and job.answer.usage.preemptions]
        for job in victims:
            self.tell(f"Running '{job.name}' again, alone, to compare its answer.")
        return [(job, await self._alone(job)) for job in victims]

    async def _background_length(self) -> int:
        """Warms the workers up, and finds their speed and whether the model can chat."""
        job = Job("warm-up", "Hello", BACKGROUND_PRIORITY, _WARM_UP_TOKENS)
        try:
            await self._send(job).result()
        except BatonError as error:
            refused = (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.FAILED_PRECONDITION)
            if error.code not in refused:
                raise
            self._chat = False
        started_s = time.monotonic()
        await self._send(job).result()
        tokens = round(_BACKGROUND_S * _WARM_UP_TOKENS / (time.monotonic() - started_s))
        return min(max(tokens, _BACKGROUND_TOKENS[0]), _BACKGROUND_TOKENS[1])

    async def _cut_in(self, background: list[Job], after_tokens: int) -> None:
        while any(job.tokens < after_tokens for job in background):  # noqa: ASYNC110
            await asyncio.sleep(_WATCH_S)
        urgent = Job("urgent", URGENT, 0, _URGENT_TOKENS)
        self.jobs.append(urgent)
        self.tell(f"An urgent question of priority 0 arrives: {URGENT}")
        await self._follow(urgent)

    async def _alone(self, job: Job) -> Answer:
        again = Job(f"{job.name} alone", job.prompt, job.priority, job.max_tokens)
        self.jobs.append(again)
        return await self._follow(again)

    def _send(self, job: Job) -> AsyncStream:
        return self.client.generate(
            None if self._chat else job.prompt,
            messages=[{"role": "user", "content": job.prompt}] if self._chat else None,
            request_id=job.name,
            priority=job.priority,
            max_tokens=job.max_tokens,
            ignore_eos=job.priority == BACKGROUND_PRIORITY,
        )

    async def _follow(self, job: Job) -> Answer:
        sent_s = time.monotonic()
        stream = self._send(job)
        async for piece in stream:
            if not job.tokens:
                job.first_token_s, job.state = time.monotonic() - sent_s, _RUNNING
            job.tokens += len(piece.token_ids)
            job.text += piece.text
        job.answer, job.state = await stream.result(), "done"
        job.total_s, job.yielded = time.monotonic() - sent_s, False
        self.tell(f"'{job.name}' is done, with {job.tokens} tokens.")
        return job.answer

    async def _watch(self) -> None:
        """Takes each job's state from the scheduler, so that the screen shows what it decided."""
        while live := {job.name: job for job in self.jobs if not job.answer}:
            (model,) = (await self.client.cluster(len(live) + 1)).models
            for request in model.requests:
                if (job := live.get(request.request_id)) and not job.answer:
                    self._observe(job, request.state, request.preemptions)
            await asyncio.sleep(_WATCH_S)

    def _observe(self, job: Job, state: str, preemptions: int) -> None:
        if preemptions and state != _RUNNING and not job.yielded:
            job.yielded = True
            self.tell(f"'{job.name}' yields its slot at token {job.tokens}.")
        elif job.yielded and state == _RUNNING:
            job.yielded = False
            self.tell(f"'{job.name}' resumes from token {job.tokens}.")
        job.state = state
