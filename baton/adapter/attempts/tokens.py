"""Runs a request that came as token ids."""

from contextlib import aclosing

from baton.adapter.attempts.attempt import Attempt
from baton.adapter.dialects import EngineRequest, Output, TokenDialect
from baton.adapter.http.errors import ServerError


def engine_request(attempt: Attempt, token_ids: list[int]) -> EngineRequest:
    place = attempt.place
    written = len(token_ids) - place.prompt_tokens
    left = place.sampling.max_tokens - written
    return EngineRequest(
        token_ids,
        written,
        left,
        place.sampling,
        attempt.traceparent,
        attempt.kv_transfer,
        place.tracestate,
    )


async def generate(attempt: Attempt, dialect: TokenDialect, vocab_size: int) -> None:
    token_ids = list(attempt.place.token_ids)
    # A server may have a lower limit of its own, and the answer must not seem complete then.
    while (request := engine_request(attempt, token_ids.copy())).max_tokens > 0:
        finish = await _stream(attempt, dialect, request, token_ids, vocab_size)
        if finish != "length" or len(token_ids) == len(request.token_ids):
            return
        attempt.kv_transfer = {}


async def _stream(
    attempt: Attempt,
    dialect: TokenDialect,
    request: EngineRequest,
    token_ids: list[int],
    vocab_size: int,
) -> str:
    """Adds to `token_ids`, and returns why it ended. Not every server keeps to the limits."""
    limit, stop_ids = len(token_ids) + request.max_tokens, set(request.sampling.stop_token_ids)
    wants_logprobs = request.logprobs is not None
    async with aclosing(dialect.generate(request, attempt.context)) as outputs:
        async for output in outputs:
            _check(output, vocab_size)
            for index, token_id in enumerate(output.token_ids):
                attempt.token(token_id, output.logprobs[index] if wants_logprobs else None)
                token_ids.append(token_id)
                if token_id in stop_ids:
                    return "stop"
                if len(token_ids) == limit:
                    return "length"
            if output.finish:
                return output.finish
    raise ServerError("the server's stream ended before the answer did")


def _check(output: Output, vocab_size: int) -> None:
    """The scheduler would disconnect the worker for it, and so hurt every other request."""
    candidates = [each.token_id for entry in output.logprobs for each in (entry.chosen, *entry.top)]
    for token_id in (*output.token_ids, *candidates):
        if type(token_id) is not int or not 0 <= token_id < vocab_size:
            raise ServerError(
                f"the server wrote a token outside the vocabulary of {vocab_size}; set --vocab-size"
            )
