"""What an answer holds, and where it ends."""

import math
from collections import Counter

from baton.conformance.results import NotApplicable, Violation
from baton.conformance.rules.rule import STEPPED, TOKENS, able, need_exact, rule
from baton.conformance.scheduler import orders
from baton.conformance.scheduler.harness import ANSWER_TOKENS, SPARE_TOKENS, Harness
from baton.conformance.state.attempt import FINISHED, Attempt
from baton.v1 import common_pb2

_MOST_AT_ONCE = 8
_PENALTY = -2.0  # it favours repeats, so that even a short answer is likely to show it
_ROUNDING = 0.05


@rule(TOKENS, essential=True)
async def whole_request(t: Harness) -> None:
    """A placed request gives its tokens, and then FINISHED."""
    await t.run(t.attempt(plain=True))


@rule(TOKENS)
async def max_tokens(t: Harness) -> None:
    """An answer ends at `max_tokens`, counted from the prompt's end, whatever the grant."""
    reference = await t.reference()
    for tokens, placed in ((1, 0), (3, 0), (5, 3)):
        attempt = await t.begin(t.attempt(answer=reference[:placed], max_tokens=tokens))
        if not t.hello.abilities.self_paced and not attempt.ended:
            t.order(orders.grant(attempt, attempt.limit + SPARE_TOKENS))
        await t.expect(attempt, FINISHED)


@rule(TOKENS)
async def stop_tokens(t: Harness) -> None:
    """An answer ends with the first of `stop_token_ids` that it samples."""
    reference = await t.reference()
    stopped = [await t.run(t.attempt(stop_token_ids=[reference[at]])) for at in (4, 0)]
    if not any(a.output[-1] in a.place.sampling.stop_token_ids for a in stopped):
        need_exact(t)
        t.compare(stopped[-1], reference[:1], "with a stop token", "Only its end may differ.")


@rule(TOKENS)
async def side_by_side(t: Harness) -> None:
    """Sequences advance together, and each gets the answer that it gets alone."""
    reference = await t.reference()
    attempts = [t.attempt(t.new_prompt(8)), t.attempt()]
    for attempt in attempts:
        t.place(attempt)
    while len(attempts) < _MOST_AT_ONCE and not t.lack_of_room(more := t.attempt(t.new_prompt(9))):
        t.place(more)
        attempts.append(more)
    if not t.hello.abilities.self_paced:
        await _step_together(t, attempts)
    for attempt in attempts:
        await t.expect(attempt, FINISHED)
    t.compare(attempts[1], reference, "beside other requests", "Keep each sequence's KV apart.")


async def _step_together(t: Harness, attempts: list[Attempt]) -> None:
    for attempt in attempts:
        await t.chunk(attempt, 0, attempt.length)
    t.order(*map(orders.grant, attempts))
    await t.until(lambda: any(a.ended for a in attempts), "the end of any of several answers")
    for attempt in attempts:
        t.check_not_lost(attempt)
        if len(attempt.output) == 1:
            raise Violation(
                f"It finished one answer before {attempt} took a step, although both were granted "
                "together. In each step, advance every sequence that can use its grant."
            )


@rule(TOKENS)
async def recompute(t: Harness) -> None:
    """Placed again with its answer so far, a request goes on as it would have."""
    need_exact(t)
    reference = await t.reference()
    resumed = await t.run(t.attempt(answer=reference[:5]))
    advice = "Compute all of `token_ids`, which holds the prompt and then the answer so far."
    t.compare(resumed, reference, "when placed with its first 5 tokens", advice)


@rule(STEPPED)
async def seeds(t: Harness) -> None:
    """Randomness depends on the seed and the token's position alone."""
    need_exact(t)
    first = await t.run(t.attempt(temperature=1))
    for placed in (0, 5):
        again = await t.run(t.attempt(answer=first.answer[:placed], temperature=1))
        advice = "Draw each token from `sampling.seed` and its position, not from a running state."
        t.compare(again, first.answer, f"when placed again with {placed} of its tokens", advice)


@rule(TOKENS, able("logprobs"))
async def logprobs(t: Harness) -> None:
    """Each token of a sequence that asks has its Logprobs, with the likeliest in falling order."""
    for wanted in (3, 0):
        attempt, plain = t.attempt(logprobs=wanted), t.attempt(t.new_prompt(8))
        await t.begin(attempt)
        if not t.lack_of_room(plain):
            await t.begin(plain)
            if not t.hello.abilities.self_paced:
                t.order(orders.grant(plain), orders.grant(attempt))
            await t.expect(plain, FINISHED)
        await t.finish(attempt)
        for token, found in zip(attempt.output, attempt.logprobs, strict=True):
            _check_logprobs(token, found, min(wanted, t.hello.model.vocab_size))


def _check_logprobs(token: int, found: common_pb2.Logprobs, wanted: int) -> None:
    values = [candidate.logprob for candidate in found.top]
    if found.chosen.token_id != token:
        raise Violation(
            f"The Logprobs of the token {token} have chosen {found.chosen.token_id}. Keep them in "
            "the order of the report's tokens."
        )
    if len(values) != wanted:
        raise Violation(
            f"Its Logprobs have {len(values)} `top` candidates, and {wanted} were asked."
        )
    if values != sorted(values, reverse=True):
        raise Violation(f"Its `top` logprobs are {values}. Put the likeliest first.")
    highest = max([found.chosen.logprob, *values])
    if not highest <= _ROUNDING or sum(map(math.exp, values)) > 1 + _ROUNDING:
        raise Violation(
            "Its probabilities add up to over 1. Give their natural logarithms, not logits."
        )


@rule(STEPPED, able("penalties"))
async def penalties(t: Harness) -> None:
    """Penalties count the answer's tokens, also those that were placed."""
    shown = t.hello.abilities.logprobs
    if not (shown or t.settings.exact):
        raise NotApplicable("it needs abilities.logprobs, or exact answers")

    def penalized(answer: list[int]) -> Attempt:
        return t.attempt(
            answer=answer,
            presence_penalty=_PENALTY,
            frequency_penalty=_PENALTY,
            logprobs=20 if shown else None,
        )

    first = await t.run(penalized([]))
    for at, found in enumerate(first.logprobs):
        _check_choice(found, Counter(first.output[:at]))
    again = await t.run(penalized(first.answer[: ANSWER_TOKENS // 2]))
    advice = "The answer begins at `prompt_tokens`, not at the end of `token_ids`."
    t.compare(again, first.answer, "with penalties, when placed with half of its tokens", advice)


def _check_choice(found: common_pb2.Logprobs, counts: Counter[int]) -> None:
    def score(candidate: common_pb2.Candidate) -> float:
        count = counts[candidate.token_id]
        return candidate.logprob - _PENALTY * (count + (count > 0))

    best = max([found.chosen, *found.top], key=score)
    if score(best) > score(found.chosen) + _ROUNDING:
        raise Violation(
            f"At temperature 0 it chose the token {found.chosen.token_id}, and by its own logprobs "
            f"the penalties put {best.token_id} first. Apply them before choosing, and report "
            "logprobs from before them."
        )
