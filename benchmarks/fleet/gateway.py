"""A pretended gateway: one GenerateMany call, and what each of its requests saw."""

import asyncio
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import repeat
from time import monotonic

import grpc
import numpy as np

from baton.net.channels import open_channel
from baton.v1 import scheduler_pb2 as pb
from baton.v1.scheduler_pb2_grpc import SchedulerServiceStub
from benchmarks.fleet.traffic import TYPICAL_STEP_S, Arrival
from benchmarks.fleet.workers import OWN_CONNECTION, VOCAB_SIZE
from benchmarks.goodput import MAX_TOKENS, SUITES

_, TTFT_MS, TPOT_MS = SUITES["chat"].classes[0]
_CREDIT_TOKENS = 1024
_RANDOM = np.random.default_rng(0)


@dataclass(slots=True)
class Answer:
    arrival: Arrival
    due_s: float  # when it was to be sent, so that a late sender counts against it
    first_token_s: float | None = None
    end_s: float | None = None
    tokens: int = 0
    credited_tokens: int = 0

    def is_on_time(self, now_s: float, factor: float) -> bool:
        """What is left of an unfinished answer is taken to come at a typical step's pace."""
        first_token_s, wanted = self.first_token_s or now_s, self.arrival.script.output_tokens
        end_s = self.end_s or now_s + (wanted - max(1, self.tokens)) * TYPICAL_STEP_S * factor
        return (
            first_token_s - self.due_s <= factor * TTFT_MS / 1e3
            and end_s - first_token_s <= factor * TPOT_MS / 1e3 * (wanted - 1) + 1e-3
        )


class Gateway:
    """With `front_end` it sends packed prompts, and gets its tokens in runs."""

    def __init__(self, factor: float, front_end: bool, messages: Counter[str]) -> None:
        self.answers: list[Answer] = []  # by handle
        self._factor, self._front_end, self._messages = factor, front_end, messages
        self._next = pb.GenerateManyRequest()
        self._has_next = asyncio.Event()

    def start(self, arrival: Arrival, due_s: float) -> None:
        start = self._next.starts.add(handle=len(self.answers), credit_tokens=_CREDIT_TOKENS)
        request = start.request
        request.ttft_slo_ms, request.tpot_slo_ms = self._factor * TTFT_MS, self._factor * TPOT_MS
        request.sampling.max_tokens = max(MAX_TOKENS, arrival.script.output_tokens)
        request.sampling.seed = arrival.script.seed
        prompt = _RANDOM.integers(1, VOCAB_SIZE, arrival.prompt_tokens, dtype=np.int32)
        if self._front_end:
            request.packed_prompt = prompt.tobytes()
            request.front_end.SetInParent()
        else:
            request.prompt_token_ids.extend(prompt.tolist())
        self.answers.append(Answer(arrival, due_s))
        self._has_next.set()

    async def run(self, address: str) -> None:
        async with (
            open_channel(address, options=OWN_CONNECTION) as channel,
            asyncio.TaskGroup() as tasks,
        ):
            call = SchedulerServiceStub(channel).GenerateMany()
            tasks.create_task(self._write(call))
            while (response := await call.read()) is not grpc.aio.EOF:
                self._messages["to gateways"] += 1
                self._read(response)
            raise ConnectionError("the scheduler ended a gateway's call")

    async def _write(self, call: grpc.aio.StreamStreamCall) -> None:
        while await self._has_next.wait():
            self._has_next.clear()
            message, self._next = self._next, pb.GenerateManyRequest()
            await call.write(message)
            self._messages["from gateways"] += 1

    def _read(self, response: pb.GenerateManyResponse) -> None:
        for began in response.began:
            self.answers[began.handle].first_token_s = monotonic()
        for run in response.runs:
            self._count(run.handles, repeat(run.tokens_each))
        self._count(response.handles, response.token_counts)
        for ended in response.ended:
            answer = self.answers[ended.handle]
            answer.end_s, wanted = monotonic(), answer.arrival.script.output_tokens
            if ended.code or answer.tokens != wanted:
                raise RuntimeError(f"{answer.tokens} of {wanted} tokens came, and then: {ended}")

    def _count(self, handles: Iterable[int], counts: Iterable[int]) -> None:
        """Credit goes back half a window at a time, as in Baton's client."""
        for handle, tokens in zip(handles, counts, strict=False):
            answer = self.answers[handle]
            answer.tokens += tokens
            if 2 * (owed := answer.tokens - answer.credited_tokens) >= _CREDIT_TOKENS:
                answer.credited_tokens = answer.tokens
                self._next.credits.add(handle=handle, tokens=owed)
                self._has_next.set()
