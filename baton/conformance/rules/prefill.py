"""Batches and their chunks."""

from baton.conformance.results import NotApplicable, Violation
from baton.conformance.rules.rule import STEPPED, Need, able, rule
from baton.conformance.scheduler import orders
from baton.conformance.scheduler.harness import Harness

_STARTS_LATE = Need(
    lambda hello: hello.abilities.chunk or hello.abilities.prefix_cache,
    "it needs abilities.chunk or prefix_cache",
)


@rule(STEPPED)
async def batch_order(t: Harness) -> None:
    """Batches are run and reported in the order given, with counts in the order of the chunks."""
    budgets = t.hello.budgets
    if budgets.batches_in_flight == 1 or budgets.batch_tokens < 7:
        raise NotApplicable("it needs two batches in flight, of 7 tokens")
    attempts = [t.attempt(t.new_prompt(tokens)) for tokens in (5, 4, 3)]
    for attempt in attempts[: max(2, budgets.max_sequences)]:
        t.place(attempt)
    first, *rest = [(attempt, 0, attempt.length) for attempt in t.epoch.live()]
    t.order(orders.batch(first), orders.batch(*rest))
    found = [list(done.computed) for done in await t.batches(2)]
    if found != (expected := [[first[2]], [end for _, _, end in rest]]):
        raise Violation(
            f"For two batches it reported `computed` as {found}, in place of {expected}. Report "
            "the oldest Batch first, and its chunks in the order given."
        )


@rule(STEPPED)
async def empty_batch(t: Harness) -> None:
    """A Batch is reported even if its sequences are gone, with `computed` 0."""
    attempt = t.attempt(t.new_prompt(min(8, t.hello.budgets.batch_tokens)))
    t.place(attempt, orders.batch((attempt, 0, attempt.length)), orders.release(attempt))
    (done,) = await t.batches()
    if done.computed[0] or done.fresh[0]:
        raise Violation(
            f"It reported `computed` {done.computed[0]} and `fresh` {done.fresh[0]} for a chunk "
            "whose sequence was released in the same Orders. Apply all of a message before the "
            "next step, and give 0 for a sequence that is gone."
        )


@rule(STEPPED, able("chunk"))
async def chunks(t: Harness) -> None:
    """A prompt in chunks gives the same answer, and no token is computed twice."""
    reference = await t.reference()
    attempt = t.attempt()
    t.place(attempt)
    length = attempt.length
    third = length // 3
    await t.chunk(attempt, 0, third)
    if (fresh := await t.chunk(attempt, third - 1, 2 * third)) > third:
        raise Violation(
            f"It had {third} tokens, and reported {fresh} as fresh for the chunk {third - 1}:"
            f"{2 * third}. Leave out any of the range that the sequence already has."
        )
    await t.chunk(attempt, 2 * third, length - 1)
    await t.chunk(attempt, length - 1, length)
    await t.finish(attempt)
    t.compare(attempt, reference, "to a prompt in chunks", "Each chunk builds on those before it.")


@rule(STEPPED, _STARTS_LATE)
async def skipped_chunk(t: Harness) -> None:
    """A chunk is skipped if KV before its start is missing, and can be ordered again."""
    attempt = t.attempt(t.new_prompt(len(t.prompt)))
    length = attempt.length
    start = max(length // 2, length - t.hello.budgets.batch_tokens)
    t.place(attempt, orders.batch((attempt, start, length)))
    (done,) = await t.batches()
    t.check_not_lost(attempt)
    if attempt.output or done.computed[0] >= start or done.fresh[0]:
        raise Violation(
            f"It had no KV before the chunk {start}:{length}, and reported `computed` "
            f"{done.computed[0]}, `fresh` {done.fresh[0]} and {len(attempt.output)} tokens. Skip "
            "such a chunk, and report the KV that the sequence really has."
        )
    await t.chunk(attempt, 0, length)
