"""Blocks that are known by their hashes."""

import secrets

from baton.conformance.results import NotApplicable, Violation
from baton.conformance.rules.rule import STEPPED, able, rule
from baton.conformance.scheduler.harness import Harness
from baton.conformance.state.attempt import Attempt


def new_salt(t: Harness) -> str:
    """One that no cache has seen. Raises NotApplicable."""
    if len(t.prompt) <= t.hello.model.block_tokens:
        raise NotApplicable("it needs room for a prompt of more than one block")
    return secrets.token_hex(8)


def hashed_tokens(t: Harness, attempt: Attempt) -> int:
    return len(attempt.place.block_hashes) * t.hello.model.block_tokens


async def expect_hit(t: Harness, attempt: Attempt, whose: str, advice: str) -> None:
    """Prefills a placed attempt whose hashed blocks the worker should have."""
    length, hashed = attempt.length, hashed_tokens(t, attempt)
    if (fresh := await t.chunk(attempt, 0, length)) > length - hashed:
        raise Violation(
            f"It computed {fresh} of {length} tokens afresh, although the first {hashed} have the "
            f"hashes of {whose}. {advice}"
        )


@rule(STEPPED, able("prefix_cache"))
async def prefix_sharing(t: Harness) -> None:
    """Attempts that name the same hashes share those blocks from the moment they are placed."""
    reference, salt = await t.reference(), new_salt(t)
    writer, reader = t.attempt(salt=salt), t.attempt(salt=salt)
    t.place(writer)
    t.place(reader)
    await t.chunk(writer, 0, writer.length)
    advice = "Share a hashed block from placement on, written or not: the scheduler counts it once."
    await expect_hit(t, reader, "a live sequence", advice)
    await t.release(writer)
    await t.settle()
    await t.finish(reader)
    advice = "A shared block is free only when its last holder has ended."
    t.compare(reader, reference, "from blocks whose writer was released", advice)


@rule(STEPPED, able("prefix_cache"))
async def prefix_cache(t: Harness) -> None:
    """Hashed blocks outlast their sequence, and give the same answer."""
    reference, salt = await t.reference(), new_salt(t)
    await t.run(t.attempt(salt=salt))
    again = t.attempt(salt=salt)
    t.place(again)
    advice = "Keep written blocks that have a hash until their room is needed."
    await expect_hit(t, again, "the request before it", advice)
    await t.finish(again)
    t.compare(again, reference, "from its cache", "A cached block must stay as it was written.")

    trusting = t.attempt(salt=salt)
    t.place(trusting)
    await t.chunk(trusting, hashed_tokens(t, trusting), trusting.length)
