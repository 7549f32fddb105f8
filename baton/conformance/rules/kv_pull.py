"""The worker as the destination of a transfer. The checker plays the source."""

import secrets

from baton.conformance.results import Violation
from baton.conformance.rules.kv_service import TRANSFER, peer_of
from baton.conformance.rules.prefix_cache import hashed_tokens, new_salt
from baton.conformance.rules.rule import able, rule
from baton.conformance.scheduler import orders
from baton.conformance.scheduler.harness import Harness
from baton.conformance.scheduler.kv_source import Offer, whole_range
from baton.conformance.state.attempt import PULL_FAILED, PULLED, Attempt
from baton.v1 import worker_pb2 as pb

_IN_PLACE = "Write each block that Read sends to its place in the sequence."


async def make_offer(t: Harness) -> Offer:
    """Takes the usual prompt's KV from the worker, to serve it as another attempt's."""
    await t.reference()
    async with peer_of(t) as peer:
        blocks = await peer.read()
    await t.release(peer.attempt)
    await t.settle()  # or a worker that writes nothing would find the KV where it left it
    whole = whole_range(t.hello.model, next(t.ids), secrets.token_bytes(16), peer.whole.end)
    offer = Offer(whole, t.hello.model.block_tokens, blocks)
    offer.flowing.set()
    t.listener.source.offer = offer
    return offer


async def _start_pull(t: Harness, offer: Offer, salt: str = "") -> Attempt:
    """As at a hand-off, the grant comes with the order."""
    attempt = t.attempt(answer=(await t.reference())[:1], salt=salt)
    order = orders.pull(attempt, t.listener.address, offer)
    t.place(attempt, order, orders.grant(attempt, attempt.length + 1))
    return attempt


async def _finish_pull(t: Harness, attempt: Attempt, when: str, advice: str) -> None:
    await t.expect(attempt, PULLED)
    await t.reach(attempt, attempt.grant)
    await t.finish(attempt)
    t.compare(attempt, await t.reference(), when, advice)


@rule(*TRANSFER)
async def pull(t: Harness) -> None:
    """Pulled KV is reported PULLED, and then gives the same answer."""
    offer = await make_offer(t)
    await _finish_pull(t, await _start_pull(t, offer), "from pulled KV", _IN_PLACE)
    if not offer.reads:
        raise Violation("It reported PULLED and never called Read. Fetch the KV from the source.")


@rule(*TRANSFER)
async def slow_pull(t: Harness) -> None:
    """While a pull waits for its source, other sequences step, and it can be released."""
    offer = await make_offer(t)
    offer.flowing.clear()
    attempt = await _start_pull(t, offer)
    await t.until(lambda: offer.reads or attempt.updates, "a call of Read on the Pull's source")
    if attempt.state == PULLED:
        raise Violation("It reported PULLED before the source had sent anything. Wait for the KV.")
    try:
        await t.settle()
    except Violation as fault:
        raise Violation(
            f"{fault} A pull was waiting meanwhile, which must hold up no step."
        ) from None
    finally:
        t.order(orders.release(attempt))
        offer.flowing.set()
    await t.until(lambda: attempt.ended, f"RELEASED of {attempt}, whose pull was under way")
    await t.settle()


@rule(*TRANSFER)
async def failed_pull(t: Harness) -> None:
    """A pull that is refused or breaks off is reported PULL_FAILED, and spoils no cached block."""
    offer = await make_offer(t)
    salt = new_salt(t) if t.hello.abilities.prefix_cache else ""
    for blocks in (0, min(1, len(offer.blocks) - 1)):
        offer.lost_after_blocks = blocks
        attempt = await _start_pull(t, offer, salt)
        if not (await t.expect(attempt, PULL_FAILED)).error:
            raise Violation("It reported PULL_FAILED with no `error`. Say what the cause was.")
        await t.settle()
        t.check_not_lost(attempt)
        await t.release(attempt)
    recomputed = await t.run(t.attempt(salt=salt))
    advice = "A block counts as written only once its bytes have arrived."
    t.compare(recomputed, await t.reference(), "after a failed pull of the same prompt", advice)


@rule(*TRANSFER, able("prefix_cache"))
async def pull_what_is_lacking(t: Harness) -> None:
    """A pull fetches only what the prefix cache lacks."""
    offer, salt = await make_offer(t), new_salt(t)
    await t.run(t.attempt(salt=salt))
    attempt = await _start_pull(t, offer, salt)
    await _finish_pull(t, attempt, "from KV that was partly cached and partly pulled", _IN_PLACE)
    cached = hashed_tokens(t, attempt)
    if early := [read.start for read in offer.reads if read.start < cached]:
        raise Violation(
            f"It read from token {early[0]}, although it had the first {cached} in its cache. "
            "Start the range at the first block that is lacking."
        )


@rule(*TRANSFER, able("prefetch"))
async def prefetch(t: Harness) -> None:
    """A Prefetch reads from its source and reports nothing. Failed or not, it changes no answer."""
    offer = await make_offer(t)
    for blocks in (None, 0):
        offer.lost_after_blocks, salt = blocks, new_salt(t)
        order = pb.Prefetch(
            source_address=t.listener.address,
            source_attempt=offer.whole.attempt,
            source_secret=offer.whole.secret,
            block_hashes=t.attempt(salt=salt).place.block_hashes,
        )
        offer.reads.clear()
        t.order(pb.Order(prefetch=order))
        await t.until(lambda: offer.reads, "a call of Read on the Prefetch's source")
        await t.settle()
        advice = "Cache a prefetched block only once the source has sent it."
        attempt = await t.run(t.attempt(salt=salt))
        t.compare(attempt, await t.reference(), "after a prefetch", advice)
