"""Orders that take a sequence off the device, and orders that come too late."""

from baton.conformance.results import NotApplicable, Violation
from baton.conformance.rules.rule import PLACEABLE, STEPPED, able, rule
from baton.conformance.scheduler import orders
from baton.conformance.scheduler.harness import ANSWER_TOKENS, Harness
from baton.conformance.state.attempt import PAUSED, RELEASED, SWAPPED_IN, SWAPPED_OUT


@rule(PLACEABLE, essential=True)
async def release(t: Harness) -> None:
    """A release is answered with RELEASED, before the sequence has begun or after."""
    unbegun = t.attempt()
    t.place(unbegun, orders.release(unbegun))
    await t.expect(unbegun, RELEASED)
    self_paced = t.hello.abilities.self_paced
    running = await t.begin(t.attempt(max_tokens=t.longest_answer if self_paced else ANSWER_TOKENS))
    if not self_paced:
        t.order(orders.grant(running), orders.release(running))
        await t.expect(running, RELEASED)
    elif not running.ended:
        await t.release(running)
    await t.settle()


@rule(PLACEABLE)
async def crossed_orders(t: Harness) -> None:
    """Orders for an attempt that has ended are ignored."""
    abilities = t.hello.abilities
    finished = await t.run(t.attempt(t.new_prompt(8), max_tokens=2))
    late = []
    if not abilities.self_paced:
        late.append(orders.grant(finished, finished.limit + 1))
    if abilities.pause:
        late.append(orders.pause(finished))
    if t.hello.budgets.host_blocks:
        late.append(orders.swap_out(finished))
    t.order(*late, orders.release(finished))
    await t.settle()


@rule(STEPPED, able("pause"))
async def pause(t: Harness) -> None:
    """A pause revokes the grant and keeps the KV, so that the answer goes on unchanged."""
    reference = await t.reference()
    attempt = await t.begin(t.attempt())
    await t.advance(attempt, 3)
    t.order(orders.grant(attempt), orders.pause(attempt))
    await t.expect(attempt, PAUSED)
    await t.settle()
    await t.finish(attempt)
    t.compare(attempt, reference, "after a pause", "A paused sequence keeps all of its KV.")


@rule(STEPPED, able("pause"))
async def pause_in_prefill(t: Harness) -> None:
    """A pause skips the sequence's chunks that have not run."""
    attempt = t.attempt(t.new_prompt(min(8, t.hello.budgets.batch_tokens)))
    t.place(attempt, orders.batch((attempt, 0, attempt.length)), orders.pause(attempt))
    await t.expect(attempt, PAUSED)
    (done,) = await t.batches()
    if done.fresh[0] or attempt.output:
        raise Violation(
            f"It computed a chunk of {attempt} that was still waiting when the pause came. Skip "
            "those chunks, and still report their batches."
        )
    await t.chunk(attempt, 0, attempt.length)


@rule(STEPPED)
async def swap(t: Harness) -> None:
    """A sequence that is swapped out and in goes on unchanged. It can be released on the host."""
    needed = t.blocks_for(len(t.prompt) + ANSWER_TOKENS)
    if t.hello.budgets.host_blocks < needed:
        raise NotApplicable(f"it needs budgets.host_blocks of {needed}")
    reference = await t.reference()
    attempt = await t.begin(t.attempt())
    await t.advance(attempt, 3)
    t.order(orders.grant(attempt), orders.swap_out(attempt))
    await t.expect(attempt, SWAPPED_OUT)
    await t.settle()  # which also writes over some of the blocks that it had
    position = attempt.length + 2
    t.order(orders.swap_in(attempt), orders.grant(attempt, position))
    await t.expect(attempt, SWAPPED_IN)
    await t.reach(attempt, position)
    await t.finish(attempt)
    t.compare(attempt, reference, "after a swap", "Restore all of the KV, the last block too.")

    abandoned = await t.begin(t.attempt())
    t.order(orders.swap_out(abandoned))
    await t.expect(abandoned, SWAPPED_OUT)
    await t.release(abandoned)
