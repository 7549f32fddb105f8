"""Runs one attempt on the server, and decides what a failure means for it."""

import asyncio
import logging

from baton.adapter import pairing, passthrough, tokens
from baton.adapter.attempt import Attempt
from baton.adapter.dialects import TokenDialect
from baton.adapter.dialects.base import COMPLETIONS
from baton.adapter.dialects.vllm import Vllm
from baton.adapter.discovery import Offer
from baton.adapter.errors import Busy, Refused, ServerError, understanding
from baton.adapter.health import Health
from baton.adapter.settings import EngineSettings
from baton.v1 import worker_pb2 as pb

log = logging.getLogger(__name__)

MAX_STRIKES = 3
MAX_REMEMBERED_REQUESTS = 4096
# An attempt that the server did not take keeps its place this long, or it would be back at once.
PAUSE_S = 0.5


class Runner:
    def __init__(self, offer: Offer, settings: EngineSettings, health: Health) -> None:
        self._dialect = offer.dialect
        self._model = offer.hello.model
        self._settings = settings
        self._health = health
        self._strikes: dict[str, int] = {}  # by request id: failures while the server worked

    async def run(self, attempt: Attempt) -> pb.Update:
        try:
            with understanding():
                return await self._work(attempt)
        except ServerError as error:
            return await self._judge(attempt, error)

    async def _work(self, attempt: Attempt) -> pb.Update:
        if attempt.place.hand_off:
            return pb.Update(kind=pb.UPDATE_KIND_PREFILLED, ticket=await self._prefill(attempt))
        if attempt.place.HasField("passthrough"):
            await passthrough.relay(attempt, self._dialect, self._settings)
        else:
            assert isinstance(self._dialect, TokenDialect), "the Hello said no_tokens"
            await tokens.write_answer(attempt, self._dialect, self._model.vocab_size)
        self._strikes.pop(attempt.place.request_id, None)
        return pb.Update(kind=pb.UPDATE_KIND_FINISHED)

    async def _prefill(self, attempt: Attempt) -> bytes:
        place, dialect = attempt.place, self._dialect
        assert isinstance(dialect, Vllm), "the Hello did not say transfer"
        if place.HasField("passthrough"):
            path = place.passthrough.path
            body, _ = passthrough.body_of(place, dialect)
        else:
            path, body = COMPLETIONS, dialect.body(tokens.ask_of(attempt, list(place.token_ids)))
        timeout_s = self._settings.silence_timeout_s
        return await pairing.prefill(dialect.server, path, body, timeout_s, attempt.traceparent)

    async def _judge(self, attempt: Attempt, error: ServerError) -> pb.Update:
        # 404 is also what a server says that has come back with another model.
        if isinstance(error, Refused) and not (error.reply and error.reply.status == 404):
            return _give_up(attempt, error)
        again = pb.Update(kind=pb.UPDATE_KIND_RELEASED, error=str(error))
        if not await self._health.can_write():
            return again
        log.warning("request %r: %s", attempt.place.request_id, error)
        if isinstance(error, Refused):
            return _give_up(attempt, error)
        if isinstance(error, Busy):
            await asyncio.sleep(PAUSE_S)
        elif attempt.kv_transfer and not attempt.has_output:
            return await self._without_kv(attempt, error)
        elif self._strike(attempt) >= MAX_STRIKES:
            return _give_up(attempt, error)
        elif not attempt.has_output:
            await asyncio.sleep(PAUSE_S)
        return again

    async def _without_kv(self, attempt: Attempt, error: ServerError) -> pb.Update:
        """vLLM does not say that it was the pull that failed, but that is likeliest."""
        if attempt.pulling:
            return pb.Update(kind=pb.UPDATE_KIND_PULL_FAILED, error=str(error))
        attempt.kv_transfer = {}
        return await self.run(attempt)

    def _strike(self, attempt: Attempt) -> int:
        """Counts the request's failures in a row. One that made progress begins a new row."""
        earlier = self._strikes.pop(attempt.place.request_id, 0)
        strikes = 1 if attempt.has_output else earlier + 1
        if strikes < MAX_STRIKES:
            self._strikes[attempt.place.request_id] = strikes
        if len(self._strikes) > MAX_REMEMBERED_REQUESTS:
            del self._strikes[next(iter(self._strikes))]
        return strikes


def _give_up(attempt: Attempt, error: ServerError) -> pb.Update:
    if error.reply and attempt.place.HasField("passthrough") and not attempt.place.hand_off:
        attempt.relay(error.reply)
        return pb.Update(kind=pb.UPDATE_KIND_FINISHED, error=str(error))
    invalid = isinstance(error, Refused)
    return pb.Update(kind=pb.UPDATE_KIND_FAILED, error=str(error), invalid=invalid)
