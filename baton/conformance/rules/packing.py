"""Packed prompts, and steps that are reported together. The check of each report reads its runs."""

from baton.conformance.results import Violation
from baton.conformance.rules.rule import STEPPED, TOKENS, able, rule
from baton.conformance.scheduler import orders
from baton.conformance.scheduler.harness import Harness
from baton.conformance.state.attempt import FINISHED

_ADVICE = "With `abilities.packed_tokens`, read `packed_token_ids` as little-endian int32."


@rule(TOKENS, able("packed_tokens"), essential=True)
async def packed_tokens(t: Harness) -> None:
    """Tokens in `packed_token_ids` give the same answer as in `token_ids`."""
    plain = await t.run(t.attempt(plain=True))
    try:
        packed = await t.run(t.attempt())
    except Violation as fault:
        raise Violation(f"{fault} The same request ran with plain tokens. {_ADVICE}") from None
    t.compare(packed, plain.answer, "to packed tokens", _ADVICE)


@rule(STEPPED)
async def held_tokens(t: Harness) -> None:
    """Tokens that it holds back are sent once no step follows, and before any update."""
    short, long = t.attempt(t.new_prompt(8), max_tokens=6), t.attempt(t.new_prompt(9))
    await t.advance(await t.begin(short), 2)
    if t.lack_of_room(long):
        return
    await t.advance(await t.begin(long), 2)
    t.order(orders.grant(short), orders.grant(long))
    await t.expect(short, FINISHED)
    if len(long.output) < len(short.output):
        raise Violation(
            f"It reported FINISHED for {short} after {len(short.output)} tokens, and only "
            f"{len(long.output)} of {long}, which took the same steps. An update goes with all "
            "the tokens before it, of every sequence."
        )
    await t.expect(long, FINISHED)


@rule(STEPPED)
async def run_order(t: Harness) -> None:
    """A run has all the tokens of its first sequence, then those of the second, and so on."""
    reference = await t.reference()
    attempts = [await t.begin(t.attempt()), await t.begin(t.attempt(t.new_prompt(8)))]
    t.order(*map(orders.grant, attempts))
    for attempt in attempts:
        await t.expect(attempt, FINISHED)
    advice = "If it sends runs, list their tokens sequence by sequence, not step by step."
    t.compare(attempts[0], reference, "beside another request", advice)


@rule(STEPPED)
async def no_runs_unasked(t: Harness) -> None:
    """After a Welcome whose `report_steps` is 0, it sends no runs."""
    await t.reconnect(report_steps=0)
    await t.run(t.attempt())
