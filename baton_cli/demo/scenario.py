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
class DemoRequest:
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
    preempted: bool = False
    answer: Answer | None = None


@dataclass
class Scenario:
    client: AsyncClient
    announce: Callable[[str], None]
    requests: list[DemoRequest] = field(default_factory=list)
    _chat: bool = True

    async def play(self) -> list[tuple[DemoRequest, Answer]]:
        """Returns each request that was preempted, with the answer that it gets when run alone."""
        length = await self._background_length()
        background = [
            DemoRequest(name, p, BACKGROUND_PRIORITY, length) for name, p in BACKGROUND.items()
        ]
        self.requests += background
        self.announce(
            f"{len(background)} requests of priority {BACKGROUND_PRIORITY} take every slot."
        )
        await asyncio.gather(
            *map(self._follow, background), self._cut_in(background, length // 4), self._watch()
        )
        victims = [
            request for request in background if request.answer and request.answer.usage.preemptions
        ]
        for request in victims:
            self.announce(f"Running '{request.name}' again, alone, to compare its answer.")
        return [(request, await self._alone(request)) for request in victims]

    async def _background_length(self) -> int:
        """Warms the workers up, and finds their speed and whether the model can chat."""
        request = DemoRequest("warm-up", "Hello", BACKGROUND_PRIORITY, _WARM_UP_TOKENS)
        try:
            await self._send(request).result()
        except BatonError as error:
            refused = (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.FAILED_PRECONDITION)
            if error.code not in refused:
                raise
            self._chat = False
        started_s = time.monotonic()
        await self._send(request).result()
        tokens = round(_BACKGROUND_S * _WARM_UP_TOKENS / (time.monotonic() - started_s))
        return min(max(tokens, _BACKGROUND_TOKENS[0]), _BACKGROUND_TOKENS[1])

    async def _cut_in(self, background: list[DemoRequest], after_tokens: int) -> None:
        while any(request.tokens < after_tokens for request in background):  # noqa: ASYNC110
            await asyncio.sleep(_WATCH_S)
        urgent = DemoRequest("urgent", URGENT, 0, _URGENT_TOKENS)
        self.requests.append(urgent)
        self.announce(f"An urgent question of priority 0 arrives: {URGENT}")
        await self._follow(urgent)

    async def _alone(self, request: DemoRequest) -> Answer:
        again = DemoRequest(
            f"{request.name} alone", request.prompt, request.priority, request.max_tokens
        )
        self.requests.append(again)
        return await self._follow(again)

    def _send(self, request: DemoRequest) -> AsyncStream:
        return self.client.generate(
            None if self._chat else request.prompt,
            messages=[{"role": "user", "content": request.prompt}] if self._chat else None,
            request_id=request.name,
            priority=request.priority,
            max_tokens=request.max_tokens,
            ignore_eos=request.priority == BACKGROUND_PRIORITY,
        )

    async def _follow(self, request: DemoRequest) -> Answer:
        sent_s = time.monotonic()
        stream = self._send(request)
        async for piece in stream:
            if not request.tokens:
                request.first_token_s, request.state = time.monotonic() - sent_s, _RUNNING
            request.tokens += len(piece.token_ids)
            request.text += piece.text
        request.answer, request.state = await stream.result(), "done"
        request.total_s, request.preempted = time.monotonic() - sent_s, False
        self.announce(f"'{request.name}' is done, with {request.tokens} tokens.")
        return request.answer

    async def _watch(self) -> None:
        """Takes each state from the scheduler, so that the screen shows what it decided."""
        while live := {request.name: request for request in self.requests if not request.answer}:
            (model,) = (await self.client.cluster(len(live) + 1)).models
            for listed in model.requests:
                if (request := live.get(listed.request_id)) and not request.answer:
                    self._observe(request, listed.state, listed.preemptions)
            await asyncio.sleep(_WATCH_S)

    def _observe(self, request: DemoRequest, state: str, preemptions: int) -> None:
        if preemptions and state != _RUNNING and not request.preempted:
            request.preempted = True
            self.announce(f"'{request.name}' yields its slot at token {request.tokens}.")
        elif request.preempted and state == _RUNNING:
            request.preempted = False
            self.announce(f"'{request.name}' resumes from token {request.tokens}.")
        request.state = state
