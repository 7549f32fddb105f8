"""Decoding under grants. The check of each report catches a token beyond its grant."""

from baton.conformance.results import Violation
from baton.conformance.rules.rule import STEPPED, able, rule
from baton.conformance.scheduler import orders
from baton.conformance.scheduler.harness import Harness
from baton.conformance.state.attempt import FINISHED


@rule(STEPPED)
async def grant_limit(t: Harness) -> None:
    """A sequence decodes up to its grant, which is an absolute position, and no further."""
    attempt = await t.begin(t.attempt())
    await t.settle()
    for tokens in (3, 2):
        await t.advance(attempt, tokens)
        await t.settle()


@rule(STEPPED)
async def lock_step(t: Harness) -> None:
    """Grants of one token give one token each, and the same answer."""
    reference = await t.reference()
    attempt = await t.begin(t.attempt())
    while not attempt.ended:
        await t.advance(attempt, 1)
    t.compare(attempt, reference, "in lock-step", "A sequence that waits must keep its state.")


@rule(STEPPED)
async def early_grant(t: Harness) -> None:
    """A grant that comes before the prompt is computed takes effect afterwards."""
    attempt = t.attempt()
    t.place(attempt, orders.grant(attempt))
    await t.settle()
    await t.chunk(attempt, 0, attempt.length)
    what = f"{attempt} to use the grant that came before its last chunk; keep such a grant"
    await t.until(lambda: attempt.ended, what)
    await t.expect(attempt, FINISHED)


@rule(STEPPED, able("pause"))
async def zero_grant(t: Harness) -> None:
    """A grant of 0 stops a sequence until its next grant, with no report."""
    reference = await t.reference()
    attempt = await t.begin(t.attempt())
    t.order(orders.grant(attempt), orders.grant(attempt, 0))
    await t.settle()
    await t.finish(attempt)
    t.compare(attempt, reference, "after a grant of 0", "A stopped sequence keeps its KV.")


@rule(STEPPED)
async def step_samples(t: Harness) -> None:
    """A report says what its last step did, from which the scheduler learns its costs."""
    attempt = t.attempt(t.new_prompt(8))
    t.place(attempt)
    fresh = await t.chunk(attempt, 0, attempt.length)
    await t.finish(attempt)
    steps = [arrival.step for arrival in t.arrivals if arrival.step]
    told = sum(step.chunk_tokens for step in steps), sum(step.decodes for step in steps)
    decode_reports = sum(arrival.has_tokens for arrival in t.arrivals) - 1
    if told != (fresh, decode_reports):
        raise Violation(
            f"Its StepSamples add up to {told[0]} chunk_tokens and {told[1]} decodes, for a "
            f"request of {fresh} whose decodes came in {decode_reports} reports. Set `step` in "
            "each report, to its last step alone. The token that a chunk samples is no decode."
        )
