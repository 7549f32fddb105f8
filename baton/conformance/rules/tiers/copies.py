"""The worker as the reader of another's cached blocks. The checker plays the source."""

import contextlib
import socket
from collections.abc import Iterator, Sequence

from grpc import StatusCode

from baton.conformance.results import Violation
from baton.conformance.rules.kv_pull import make_offer
from baton.conformance.rules.rule import able, rule
from baton.conformance.rules.tiers.steps import (
    SHARES,
    cached_blocks,
    check_counts,
    empty_host,
    finish_from_copy,
    load,
    load_and_answer,
    new_hashes,
    result_of,
    run_copy,
    save,
)
from baton.conformance.scheduler import orders
from baton.conformance.scheduler.harness import Harness
from baton.conformance.scheduler.kv_source import Offer
from baton.v1 import worker_pb2 as pb

_READ_ALL = "Read the order's `id` from token 0, with its `source_secret`, and set `cached`."


def _from(t: Harness, offer: Offer, copy: pb.CopyBlocks) -> pb.CopyBlocks:
    """Makes the offer the share that the copy reads."""
    offer.whole.attempt, offer.whole.cached = copy.id, True
    offer.whole.end = len(copy.block_hashes) * offer.block_tokens
    offer.reads.clear()
    copy.source_address, copy.source_secret = t.listener.address, offer.whole.secret
    return copy


async def _start_stalled(t: Harness, offer: Offer, copy: pb.CopyBlocks) -> None:
    """Returns when the worker waits for the source, which sends nothing until it is `flowing`."""
    offer.flowing.clear()
    t.order(pb.Order(copy_blocks=_from(t, offer, copy)))
    done = t.epoch.copies.done
    await t.until(lambda: offer.reads or copy.id in done, "a call of Read on the copy's source")
    if copy.id in done:
        error = f" ({done[copy.id].error[:300]})" if done[copy.id].error else ""
        raise Violation(f"It reported a copy before its source sent anything{error}. {_READ_ALL}")


@contextlib.contextmanager
def _dead_address(t: Harness) -> Iterator[str]:
    """A port of the checker's own, which refuses every connection."""
    family, kind, _, _, address = socket.getaddrinfo(t.settings.host, 0, type=socket.SOCK_STREAM)[0]
    with socket.socket(family, kind) as unheard:
        unheard.bind(address)
        yield f"{t.listener.address.rpartition(':')[0]}:{unheard.getsockname()[1]}"


@rule(*SHARES)
async def copy_from_worker(t: Harness) -> None:
    """Blocks from another worker give the same answer, and other sequences step meanwhile."""
    offer, (salt, hashes) = await make_offer(t), new_hashes(t)
    attempt, copy = t.attempt(salt=salt), load(t, hashes)
    t.place(attempt)
    await _start_stalled(t, offer, copy)
    try:
        await t.settle()
    except Violation as fault:
        raise Violation(
            f"{fault} A copy was waiting meanwhile, which must hold up no step."
        ) from None
    finally:
        offer.flowing.set()
    done, count = await result_of(t, copy), len(hashes)
    check_counts(done, count, count, "a copy from another worker", _READ_ALL)
    await finish_from_copy(t, attempt, await t.reference())


async def _copy_in_vain(t: Harness, offer: Offer, source: str, address: str = "") -> None:
    """The source sends `offer.lost_after_blocks`, unless it is at another address."""
    salt, hashes = new_hashes(t)
    attempt, copy = t.attempt(salt=salt), _from(t, offer, load(t, hashes))
    copy.source_address = address or copy.source_address
    t.place(attempt)
    done, sent = await run_copy(t, copy), offer.lost_after_blocks or 0
    is_stale = offer.loss is StatusCode.OK
    if is_stale or done.blocks > sent:  # what came before an error may be thrown away
        advice = "Count the blocks that arrived, and no others."
        check_counts(done, sent, sent, f"a copy from a source that {source}", advice)
    if bool(done.error) == is_stale:
        raise Violation(
            f"It gave {'an' if done.error else 'no'} `error` for a source that {source}. Say why "
            "a copy stopped short, unless a block was simply gone."
        )
    t.check_not_lost(attempt)
    if (found := await cached_blocks(t, attempt)) != done.blocks:
        raise Violation(
            f"It reported `blocks` {done.blocks} from a source that {source}, and then took "
            f"{found} as cached. A block counts as written only once its bytes have arrived."
        )
    await t.finish(attempt)
    advice = "Compute whatever did not arrive."
    t.compare(attempt, await t.reference(), f"after a copy from a source that {source}", advice)


@rule(*SHARES)
async def stale_source(t: Harness) -> None:
    """A source that has lost some blocks gives a short BlocksCopied, and the rest is computed."""
    offer = await make_offer(t)
    offer.loss = StatusCode.OK
    for blocks, source in enumerate(("had no block", "had only the first block")):
        offer.lost_after_blocks = blocks
        await _copy_in_vain(t, offer, source)


@rule(*SHARES)
async def dead_source(t: Harness) -> None:
    """A source that refuses, breaks off or is down gives a short BlocksCopied with an `error`."""
    offer = await make_offer(t)
    offer.lost_after_blocks, offer.loss = 1, StatusCode.UNAVAILABLE
    await _copy_in_vain(t, offer, "broke off")
    offer.lost_after_blocks, offer.loss = 0, StatusCode.NOT_FOUND
    await _copy_in_vain(t, offer, "refused")
    with _dead_address(t) as address:
        await _copy_in_vain(t, offer, "was down", address)


@rule(*SHARES)
async def copy_released(t: Harness) -> None:
    """A copy whose sequence is released writes nothing to the blocks that it had."""
    offer, (salt, hashes) = await make_offer(t), new_hashes(t)
    prompt = t.new_prompt(len(t.prompt))
    expected = (await t.run(t.attempt(prompt))).answer
    attempt, copy = t.attempt(salt=salt), load(t, hashes)
    t.place(attempt)
    await _start_stalled(t, offer, copy)
    try:
        await t.release(attempt)
        successor = await t.begin(t.attempt(prompt))
    finally:
        offer.flowing.set()
    done = await result_of(t, copy)
    await t.finish(successor)
    advice = "Before each write, see that a sequence still holds the block."
    t.compare(successor, expected, "in blocks that a copy was meant for", advice)
    check_counts(done, 0, 0, "a copy whose sequence was released", advice)


async def _start_spill(t: Harness) -> tuple[Offer, str, Sequence[int], pb.CopyBlocks]:
    offer, (salt, hashes) = await make_offer(t), new_hashes(t)
    empty_host(t, len(hashes))
    await _start_stalled(t, offer, copy := save(t, hashes))
    return offer, salt, hashes, copy


@rule(*SHARES, able("host_cache"))
async def copy_to_host(t: Harness) -> None:
    """Another worker's blocks can be copied to host memory, and loaded from there."""
    offer, salt, hashes, copy = await _start_spill(t)
    offer.flowing.set()
    done, count = await result_of(t, copy), len(hashes)
    check_counts(done, count, count, "a copy from another worker to the host", _READ_ALL)
    await load_and_answer(t, salt, await t.reference())


@rule(*SHARES, able("host_cache"))
async def drop_during_copy(t: Harness) -> None:
    """A block that is dropped while a copy to the host is under way is not added."""
    offer, salt, hashes, copy = await _start_spill(t)
    t.order(orders.drop(hashes[-1:]))
    try:
        await t.settle()
    finally:
        offer.flowing.set()
    kept, advice = len(hashes) - 1, "DropBlocks keeps the copies under way from adding a block."
    if (await result_of(t, copy)).blocks > kept:
        raise Violation(f"A copy counted a block that was dropped meanwhile. {advice}")
    t.place(t.attempt(salt=salt))
    done = await run_copy(t, load(t, hashes))
    check_counts(done, kept, kept, "a load whose last block was dropped during its save", advice)
