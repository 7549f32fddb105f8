"""Reading an answer, for both clients."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager

from baton.client.blocking import SyncOrAsync
from baton.client.multiplexer import Multiplexer
from baton.client.results import Answer, Piece
from baton.client.state import RequestState
from baton.v1.scheduler_pb2 import RateLimits


class BaseStream(ABC):
    """One answer. Leaving a `with` block or a loop early, or dropping the stream, cancels it."""

    def __init__(
        self, multiplexer: Multiplexer, lock: AbstractContextManager[object], state: RequestState
    ) -> None:
        self._multiplexer, self._lock, self._state = multiplexer, lock, state
        with lock:
            multiplexer.submit(state)

    @property
    def request_id(self) -> str:
        return self._state.start.request.request_id

    @property
    def seed(self) -> int:
        return self._state.start.request.sampling.seed

    @property
    def trace_id(self) -> str:
        """Empty until a scheduler has accepted or refused the request."""
        return self._state.trace_id

    @property
    def rate_limits(self) -> RateLimits | None:
        """What was left of the tenant's when the request was accepted, if it has any."""
        return self._state.rate_limits

    @SyncOrAsync
    async def accepted(self) -> None:
        """Waits until a scheduler has accepted the request, and raises if it was refused."""
        with self._lock:
            while not self._state.accepted and self._state.outcome is None:
                await self._wait()
        if not self._state.accepted:
            self._state.result()

    async def _read(self) -> Piece | None:
        with self._lock:
            while (piece := self._multiplexer.take(self._state)) is None:
                if self._state.outcome is not None:
                    self._state.result()
                    return None
                await self._wait()
        return piece

    @SyncOrAsync
    async def read(self) -> Piece | None:
        """Waits for the next piece. None: the answer is complete."""
        return await self._read()

    @SyncOrAsync
    async def result(self) -> Answer:
        """Reads to the end and returns the whole answer, with the pieces already read."""
        try:
            while await self._read():
                pass
        finally:
            self.cancel()
        return self._state.result()

    def finish(self, output_tokens: int) -> None:
        """Ends a `front_end` answer at that many tokens, with success. Then call `result`."""
        with self._lock:
            self._multiplexer.finish(self._state, output_tokens)

    def cancel(self) -> None:
        with self._lock:
            self._multiplexer.cancel(self._state)

    @abstractmethod
    async def _wait(self) -> None:
        """Waits until the request's state may have changed."""
