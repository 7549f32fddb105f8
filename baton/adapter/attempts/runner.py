"""Runs one attempt on the server, and decides what a failure means for it."""

import asyncio
import logging

from baton.adapter.attempts import passthrough, resumable, tokens
from baton.adapter.attempts.attempt import Attempt
from baton.adapter.attempts.bodies import body_of
from baton.adapter.dialects import TokenDialect, kv_transfer
from baton.adapter.dialects.base import COMPLETIONS
from baton.adapter.dialects.vllm import Vllm
from baton.adapter.discovery import Registration
from baton.adapter.health import HealthMonitor
from baton.adapter.http.errors import (
    AnswerFailed,
    RequestRejected,
    ServerBusy,
    ServerError,
    parsing_reply,
)
from baton.adapter.settings import EngineSettings
from baton.v1 import worker_pb2 as pb

log = logging.getLogger(__name__)

MAX_FAILURES = 3
MAX_REMEMBERED_REQUESTS = 4096
# An attempt that the server did not take keeps its place this long, or it would be back at once.
RETRY_DELAY_S = 0.5


class AttemptRunner:
    def __init__(
        self, registration: Registration, settings: EngineSettings, health: HealthMonitor
    ) -> None:
        self._dialect = registration.dialect
        self._model = registration.hello.model
        self._settings = settings
        self._health = health
        self._failures: dict[str, int] = {}  # by request id: failures while the server worked

    async def run(self, attempt: Attempt) -> pb.Update:
        try:
            with parsing_reply():
                return await self._execute(attempt)
        except ServerError as error:
            return await self._handle_error(attempt, error)

    async def _execute(self, attempt: Attempt) -> pb.Update:
        if attempt.place.hand_off:
            return pb.Update(kind=pb.UPDATE_KIND_PREFILLED, ticket=await self._prefill(attempt))
        if attempt.place.passthrough.resumable:
            await resumable.relay(attempt, self._dialect)
        elif attempt.place.HasField("passthrough"):
            await passthrough.relay(attempt, self._dialect, self._settings)
        else:
            assert isinstance(self._dialect, TokenDialect), "the Hello said no_tokens"
            await tokens.generate(attempt, self._dialect, self._model.vocab_size)
        self._failures.pop(attempt.place.request_id, None)
        return pb.Update(kind=pb.UPDATE_KIND_FINISHED)

    async def _prefill(self, attempt: Attempt) -> bytes:
        place, dialect = attempt.place, self._dialect
        assert isinstance(dialect, Vllm), "the Hello did not say transfer"
        if place.passthrough.resumable:
            path, body = COMPLETIONS, await resumable.prefill_body(attempt, dialect)
        elif place.HasField("passthrough"):
            path = place.passthrough.path
            body, _ = body_of(place, dialect)
        else:
            path = COMPLETIONS
            body = dialect.body(
                tokens.engine_request(attempt, list(place.token_ids)), attempt.context
            )
        timeout_s = self._settings.silence_timeout_s
        return await kv_transfer.prefill(
            dialect.server, path, body, timeout_s, attempt.trace_context, attempt.context
        )

    async def _handle_error(self, attempt: Attempt, error: ServerError) -> pb.Update:
        # 404 is also what a server says that has come back with another model.
        if isinstance(error, RequestRejected) and not (error.reply and error.reply.status == 404):
            return _fail(attempt, error)
        retry = pb.Update(kind=pb.UPDATE_KIND_RELEASED, error=str(error))
        if not await self._health.can_generate():
            return retry
        log.warning("request %r: %s", attempt.place.request_id, error)
        if isinstance(error, RequestRejected | AnswerFailed):
            return _fail(attempt, error)
        if isinstance(error, ServerBusy):
            await asyncio.sleep(RETRY_DELAY_S)
        elif attempt.kv_transfer and not attempt.has_output:
            return await self._retry_without_kv(attempt, error)
        elif self._count_failure(attempt) >= MAX_FAILURES:
            return _fail(attempt, error)
        elif not attempt.has_output:
            await asyncio.sleep(RETRY_DELAY_S)
        return retry

    async def _retry_without_kv(self, attempt: Attempt, error: ServerError) -> pb.Update:
        """vLLM does not say that it was the pull that failed, but that is likeliest."""
        if attempt.pulling:
            return pb.Update(kind=pb.UPDATE_KIND_PULL_FAILED, error=str(error))
        attempt.kv_transfer = {}
        return await self.run(attempt)

    def _count_failure(self, attempt: Attempt) -> int:
        """Counts the request's consecutive failures. Progress resets the count."""
        earlier = self._failures.pop(attempt.place.request_id, 0)
        failures = 1 if attempt.has_output else earlier + 1
        if failures < MAX_FAILURES:
            self._failures[attempt.place.request_id] = failures
        if len(self._failures) > MAX_REMEMBERED_REQUESTS:
            del self._failures[next(iter(self._failures))]
        return failures


def _fail(attempt: Attempt, error: ServerError) -> pb.Update:
    place = attempt.place
    has_status = attempt.has_output or bool(place.token_ids)
    if error.reply and place.HasField("passthrough") and not (place.hand_off or has_status):
        attempt.relay(error.reply)
        return pb.Update(kind=pb.UPDATE_KIND_FINISHED, error=str(error))
    invalid = isinstance(error, RequestRejected)
    return pb.Update(kind=pb.UPDATE_KIND_FAILED, error=str(error), invalid=invalid)
