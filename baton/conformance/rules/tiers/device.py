"""What the device's cache gains when an attempt ends, and what it gives up first."""

import secrets

from baton.conformance.results import NotApplicable, Violation
from baton.conformance.rules.rule import STEPPED, able, rule
from baton.conformance.rules.tiers.steps import (
    FILLABLE,
    cache_prompt,
    cached_blocks,
    evict_all,
    need_context,
    new_hashes,
    prompt_of_blocks,
)
from baton.conformance.scheduler import orders
from baton.conformance.scheduler.harness import ANSWER_TOKENS, Harness
from baton.conformance.state.attempt import FINISHED

_DEMOTED_BLOCKS = 6
_LEAST_POOL_BLOCKS = 16  # so that older blocks lie before the demoted ones


async def _first_turn(t: Harness, salt: str, length: int, released: bool) -> list[int]:
    """Returns all its tokens, which are `length`."""
    attempt = t.attempt(salt=salt, max_tokens=length - len(t.prompt) + released)
    attempt.place.cache_answer = True
    attempt.place.hash_seed = attempt.place.block_hashes[-1]
    await t.begin(attempt)
    while attempt.length < length:
        await t.advance(attempt, min(ANSWER_TOKENS, length - attempt.length))
    await (t.release(attempt) if released else t.expect(attempt, FINISHED))
    return [*t.prompt, *attempt.output]


@rule(STEPPED, able("answer_cache"))
async def answer_cache(t: Harness) -> None:
    """With `cache_answer`, the next prompt finds the answer's whole blocks, however it ended."""
    size, blocks = t.hello.model.block_tokens, t.blocks_for(len(t.prompt)) + 2
    need_context(t, blocks * size + 2 + ANSWER_TOKENS)
    for released, ending in ((False, "FINISHED"), (True, "RELEASED")):
        salt, _ = new_hashes(t)
        prompt = await _first_turn(t, salt, blocks * size, released) + t.prompt[:2]
        turn = t.attempt(prompt, salt=salt)
        t.place(turn)
        found = await cached_blocks(t, turn)
        if found < blocks - 1:
            raise Violation(
                f"After {ending} it had {found} of the {blocks - 1} blocks that prompt and answer "
                "had filled. However an attempt ends, cache those after `block_hashes`: the first "
                "is hashed with `hash_seed`, and each hash seeds the next."
            )
        if found == blocks:
            raise Violation(
                "It cached the block that ends with the answer's last token, which has no KV. "
                "Cache only blocks that are fully written."
            )
        await t.finish(turn)
        expected = (await t.run(t.attempt(prompt))).answer
        t.compare(turn, expected, "from a cached answer", "Cache the blocks as they were written.")


@rule(STEPPED, able("answer_cache"), FILLABLE)
async def demote(t: Harness) -> None:
    """Demoted blocks are the next to be evicted, the last one first."""
    if t.hello.budgets.kv_blocks < _LEAST_POOL_BLOCKS:
        raise NotApplicable(f"it needs budgets.kv_blocks of {_LEAST_POOL_BLOCKS}")
    prompt, salt = prompt_of_blocks(t, _DEMOTED_BLOCKS), secrets.token_hex(8)
    await evict_all(t)
    hashes = (await cache_prompt(t, prompt, salt)).place.block_hashes
    t.order(orders.demote(hashes))
    await cache_prompt(t, prompt_of_blocks(t, _DEMOTED_BLOCKS // 2))
    again = t.attempt(prompt, max_tokens=1, salt=salt)
    t.place(again)
    found = await cached_blocks(t, again)
    if found == _DEMOTED_BLOCKS:
        raise Violation(
            "With a full pool it made room for a new prompt, and kept all the demoted blocks. "
            "Evict them before any other."
        )
    if not found:
        raise Violation(
            f"It needed room for {_DEMOTED_BLOCKS // 2} blocks, and gave up the first of "
            f"{_DEMOTED_BLOCKS} demoted ones. Evict from the last, and only when room is needed."
        )
