"""A client for a reader that wants to know when tokens come, and not what they are."""

import asyncio
import time
from collections.abc import Callable
from typing import Unpack

from baton.client import Answer, AsyncClient, RequestOptions, Tls
from baton.client.multiplexer import DEADLINE_GRACE_S
from baton.client.request import Prompt, build_start
from baton.client.state import RequestState
from baton.v1.insight_pb2 import GetActivityRequest, GetActivityResponse
from baton.v1.insight_pb2_grpc import InsightServiceStub


class CountingClient(AsyncClient):
    """It calls back, because waking a task for each token costs more than receiving it."""

    def __init__(
        self,
        address: str,
        *,
        api_key: str | None = None,
        tls: Tls | None = None,
        resume_timeout_s: float = 10.0,
    ) -> None:
        # Nothing is ever unread, so there is no use for read credit.
        super().__init__(
            address, api_key=api_key, tls=tls, credit_tokens=0, resume_timeout_s=resume_timeout_s
        )

    async def activity(self, timeout_s: float = 10) -> GetActivityResponse:
        call = InsightServiceStub(self._channel).GetActivity
        response: GetActivityResponse = await self._call(call, GetActivityRequest(), timeout_s)
        return response

    async def count(
        self, prompt: Prompt, on_progress: Callable[[int], None], **options: Unpack[RequestOptions]
    ) -> Answer:
        """Runs a request to its end. `on_progress` gets the answer's length, new or not."""
        ended = asyncio.Event()

        def wake() -> None:
            on_progress(len(state.token_ids))
            if state.outcome is not None:
                ended.set()

        state = RequestState(build_start(prompt, options), time.monotonic(), wake)
        self._multiplexer.submit(state)
        timeout_s = options.get("timeout_s")
        try:
            async with asyncio.timeout(timeout_s and timeout_s + DEADLINE_GRACE_S):
                await ended.wait()
        except TimeoutError:
            self._multiplexer.expire(state)
        finally:
            self._multiplexer.cancel(state)
            state.wake = lambda: None  # or the cycle keeps the prompt until a collection
        return state.result()
