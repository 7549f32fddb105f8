"""Toy requests that keep coming while a fault strikes."""

import asyncio
import itertools
import random
import time

from baton.client import AsyncClient
from worker_runtime.toy import reference_answer


class SteadyLoad:
    """Keeps answers streaming inside the block. Each must be the undisturbed one."""

    def __init__(self, client: AsyncClient, streams, answer_tokens=200, as_text=False):
        """`as_text` is for a client that gets no token ids."""
        self._as_text = as_text
        self.answers = 0
        self._client, self._streams, self._answer_tokens = client, streams, answer_tokens
        self._last_sent_s = [-1.0] * streams  # of the request whose answer last came whole
        self._last_piece_s = [0.0] * streams
        self._pauses_s = [0.0] * streams
        self._stopping = False

    async def __aenter__(self):
        self._tasks = [asyncio.create_task(self._run(lane)) for lane in range(self._streams)]
        return self

    async def __aexit__(self, failure, *_):
        self._stopping = True
        for task in self._tasks if failure else ():
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=bool(failure))

    async def pause_after_s(self, fault) -> float:
        """Strikes while all stream. Returns the longest gap in any, once all have recovered."""
        await self._flowing()
        self._pauses_s = [0.0] * self._streams
        await asyncio.to_thread(fault)
        await self._flowing()
        return max(self._pauses_s)

    async def _flowing(self):
        """Waits until each stream has had a whole answer that was asked for after now."""
        now_s = time.monotonic()
        while min(self._last_sent_s) < now_s:
            done, _ = await asyncio.wait(self._tasks, timeout=0.02)
            for task in done:
                task.result()

    async def _run(self, lane):
        rng = random.Random(lane)
        for seed in itertools.takewhile(lambda _: not self._stopping, itertools.count()):
            prompt, sent_s = [*rng.randbytes(200)], time.monotonic()
            tokens = rng.randint(self._answer_tokens // 2, self._answer_tokens)
            sampling = {"temperature": 1, "seed": seed, "ignore_eos": True}
            token_ids, text = [], ""
            async for piece in self._client.generate(prompt, max_tokens=tokens, **sampling):
                token_ids, text = token_ids + piece.token_ids, text + piece.text
                last_s, self._last_piece_s[lane] = self._last_piece_s[lane], time.monotonic()
                self._pauses_s[lane] = max(self._pauses_s[lane], self._last_piece_s[lane] - last_s)
            right = reference_answer(prompt, tokens, **sampling)
            is_right = text == _text_of(right) if self._as_text else token_ids == right
            assert is_right, "a wrong answer"
            self.answers += 1
            self._last_sent_s[lane] = sent_s


def _text_of(token_ids):
    """The toy model's tokens are bytes, and one more that ends an answer."""
    return bytes(token for token in token_ids if token < 256).decode(errors="replace")
