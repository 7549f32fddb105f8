"""Whether a cell answers."""

import logging
import math
import time
from collections.abc import Awaitable
from typing import TypeVar

from grpc import StatusCode

from baton.client import AsyncClient, BatonError

log = logging.getLogger(__name__)

T = TypeVar("T")

# A cell that leaves a question unanswered for this long, and sends no token either, is down.
SILENCE_S = 2.0


class Liveness:
    def __init__(self, client: AsyncClient) -> None:
        self.unanswered_since_s = math.inf
        self._client = client
        self._unreachable = False
        self._reported = False

    @property
    def is_down(self) -> bool:
        quiet_since_s = max(self.unanswered_since_s, self._client.heard_at_s)
        return self._unreachable or time.monotonic() - quiet_since_s >= SILENCE_S

    def expect_answer(self) -> None:
        self.unanswered_since_s = min(self.unanswered_since_s, time.monotonic())

    async def watch(self, call: Awaitable[T]) -> T:
        """Makes a call to the cell, and learns from how it goes."""
        self.expect_answer()
        try:
            result = await call
        except BatonError as error:
            self._note(error)
            raise
        self._note(None)
        return result

    def _note(self, error: BatonError | None) -> None:
        code = error.code if error else StatusCode.OK
        if code is not StatusCode.DEADLINE_EXCEEDED:
            self.unanswered_since_s = math.inf
            self._unreachable = code is StatusCode.UNAVAILABLE
        if self.is_down != self._reported:
            self._reported = self.is_down
            if self._reported:
                log.warning("cell %s is down: %s", self._client.address, error)
            else:
                log.info("cell %s answers again", self._client.address)
