"""What the rules about cached blocks have in common."""

import secrets
from collections.abc import Sequence

from baton.conformance.results import NotApplicable, Violation
from baton.conformance.rules.kv_service import TRANSFER
from baton.conformance.rules.prefix_cache import expect_hit
from baton.conformance.rules.rule import STEPPED, Need, able
from baton.conformance.scheduler import orders
from baton.conformance.scheduler.harness import Harness
from baton.conformance.state.attempt import Attempt
from baton.conformance.state.hello import host_cache_capacity
from baton.v1 import worker_pb2 as pb

MAX_FILLED_TOKENS = 2**16

HOST = (STEPPED, able("host_cache"))
SHARES = (*TRANSFER, able("share_blocks"))
FILLABLE = Need(
    lambda hello: hello.budgets.kv_blocks * hello.model.block_tokens <= MAX_FILLED_TOKENS,
    f"it fills the KV pool, which must then have at most {MAX_FILLED_TOKENS:,} tokens",
)


def new_hashes(t: Harness) -> tuple[str, list[int]]:
    """A salt that no cache has seen, and the usual prompt's hashes by it. Raises NotApplicable."""
    salt = secrets.token_hex(8)
    hashes = list(t.attempt(salt=salt).place.block_hashes)
    if len(hashes) < 2:
        raise NotApplicable("it needs room for a prompt of more than two blocks")
    return salt, hashes


def unknown_hash() -> int:
    return secrets.randbits(63) | 2**63


def need_context(t: Harness, tokens: int) -> None:
    if tokens > t.hello.model.context_tokens:
        raise NotApplicable(f"it needs model.context_tokens of {tokens}")


def prompt_of_blocks(t: Harness, blocks: int) -> list[int]:
    """One with exactly so many hashed blocks, and room for two more tokens."""
    tokens = blocks * t.hello.model.block_tokens + 1
    need_context(t, tokens + 2)
    return t.new_prompt(tokens)


async def cache_prompt(t: Harness, prompt: Sequence[int], salt: str = "") -> Attempt:
    return await t.run(t.attempt(prompt, max_tokens=1, salt=salt or secrets.token_hex(8)))


async def evict_all(t: Harness) -> None:
    """Has other prompts computed, until they fill the pool. Nothing may be placed."""
    model, budgets = t.hello.model, t.hello.budgets
    tokens = min(model.context_tokens - 3, budgets.batch_tokens - 1)
    blocks = max(1, min(tokens // model.block_tokens, budgets.kv_blocks // 4))
    prompt = prompt_of_blocks(t, blocks)
    for _ in range(0, budgets.kv_blocks, blocks):
        await cache_prompt(t, prompt)


async def cached_blocks(t: Harness, attempt: Attempt) -> int:
    """Prefills a placed attempt, and returns how many of its blocks were not computed."""
    length = attempt.length
    return (length - await t.chunk(attempt, 0, length)) // t.hello.model.block_tokens


def empty_host(t: Harness, blocks: int) -> None:
    """Makes room for so many in the host cache. Raises NotApplicable."""
    if host_cache_capacity(t.hello) < blocks:
        raise NotApplicable(f"it needs a host cache of {blocks} blocks")
    saves = (copy for copy in t.epoch.copies.ordered.values() if copy.to == pb.TIER_HOST)
    saved = [each for copy in saves for each in copy.block_hashes]
    t.order(orders.drop([*t.hello.host_cached_blocks, *saved]))


def save(t: Harness, hashes: Sequence[int]) -> pb.CopyBlocks:
    return pb.CopyBlocks(id=next(t.ids), block_hashes=hashes, to=pb.TIER_HOST)


def load(t: Harness, hashes: Sequence[int]) -> pb.CopyBlocks:
    return pb.CopyBlocks(id=next(t.ids), block_hashes=hashes, to=pb.TIER_DEVICE)


async def result_of(t: Harness, copy: pb.CopyBlocks) -> pb.BlocksCopied:
    done = t.epoch.copies.done
    what = f"BlocksCopied of copy {copy.id}; each copy is reported, even if it copied nothing"
    await t.until(lambda: copy.id in done, what)
    return done[copy.id]


async def run_copy(t: Harness, copy: pb.CopyBlocks) -> pb.BlocksCopied:
    t.order(pb.Order(copy_blocks=copy))
    return await result_of(t, copy)


def check_counts(done: pb.BlocksCopied, blocks: int, copied: int, what: str, advice: str) -> None:
    if (done.blocks, done.copied_blocks) != (blocks, copied):
        error = f" ({done.error[:300]})" if done.error else ""
        raise Violation(
            f"For {what} it reported `blocks` {done.blocks} and `copied_blocks` "
            f"{done.copied_blocks}{error}, in place of {blocks} and {copied}. {advice}"
        )


async def saved_prompt(t: Harness) -> tuple[str, list[int]]:
    """Has the usual prompt computed under a new salt, and saved to host memory."""
    salt, hashes = new_hashes(t)
    empty_host(t, len(hashes))
    await t.run(t.attempt(salt=salt))
    done, count = await run_copy(t, save(t, hashes)), len(hashes)
    advice = "Copy each block that the device has cached."
    check_counts(done, count, count, "a save of a prompt that it had just computed", advice)
    return salt, hashes


async def finish_from_copy(t: Harness, attempt: Attempt, reference: list[int]) -> None:
    advice = "A block that a copy has filled counts as written."
    await expect_hit(t, attempt, "blocks that it reported copied", advice)
    await t.finish(attempt)
    advice = "Write each block's bytes, unchanged, to the block that has its hash."
    t.compare(attempt, reference, "from copied blocks", advice)


async def load_and_answer(t: Harness, salt: str, reference: list[int]) -> None:
    """The usual prompt's blocks must be in host memory alone."""
    attempt = t.attempt(salt=salt)
    copy = load(t, attempt.place.block_hashes)
    t.place(attempt, pb.Order(copy_blocks=copy))
    count, advice = len(copy.block_hashes), "Keep a block in host memory until DropBlocks."
    check_counts(await result_of(t, copy), count, count, "a load of saved blocks", advice)
    await finish_from_copy(t, attempt, reference)
