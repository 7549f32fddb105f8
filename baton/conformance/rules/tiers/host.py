"""The host cache, and copies between a worker's own tiers."""

from baton.conformance.results import Violation
from baton.conformance.rules.rule import rule
from baton.conformance.rules.tiers.steps import (
    FILLABLE,
    HOST,
    check_counts,
    empty_host,
    evict_all,
    load,
    load_and_answer,
    new_hashes,
    result_of,
    run_copy,
    save,
    saved_prompt,
    unknown_hash,
)
from baton.conformance.scheduler import orders
from baton.conformance.scheduler.harness import Harness
from baton.v1 import worker_pb2 as pb


@rule(*HOST)
async def host_save(t: Harness) -> None:
    """A save leaves out what the host cache has, and stops at the first block that is gone."""
    salt, hashes = new_hashes(t)
    empty_host(t, len(hashes) + 1)
    await t.run(t.attempt(salt=salt))
    done = await run_copy(t, save(t, [hashes[0], unknown_hash(), *hashes[1:]]))
    advice = "Stop at the first block that cannot be had."
    check_counts(done, 1, 1, "a save whose second block it lacks", advice)
    if done.error:
        raise Violation("It gave an `error` for a block that was simply gone. Leave it empty.")
    done, count = await run_copy(t, save(t, hashes)), len(hashes)
    advice = "Count the blocks that the tier has in `blocks`, and do not copy them again."
    check_counts(done, count, count - 1, "a save whose first block was on the host", advice)


@rule(*HOST)
async def copy_reports(t: Harness) -> None:
    """Every CopyBlocks gets exactly one BlocksCopied, even if there is nothing to copy."""
    salt, hashes = new_hashes(t)
    empty_host(t, len(hashes))
    await t.run(t.attempt(salt=salt))
    gone = [unknown_hash()]
    copies = [save(t, hashes), save(t, hashes), load(t, hashes), save(t, gone), load(t, gone)]
    t.order(*(pb.Order(copy_blocks=copy) for copy in copies))
    for copy in copies:
        await result_of(t, copy)
    await t.settle()


@rule(*HOST, FILLABLE)
async def host_load(t: Harness) -> None:
    """Blocks that are saved, evicted and loaded for a placed sequence give the same answer."""
    reference = await t.reference()
    salt, hashes = await saved_prompt(t)
    await evict_all(t)
    advice = "Evict saved blocks like any others, and load only blocks that a sequence holds."
    done = await run_copy(t, load(t, hashes))
    check_counts(done, 0, 0, "a load of evicted blocks, with nothing placed,", advice)
    await load_and_answer(t, salt, reference)


@rule(*HOST)
async def host_drop(t: Harness) -> None:
    """DropBlocks frees the blocks that it names in the host cache, and no others."""
    _, hashes = await saved_prompt(t)
    t.order(orders.drop([unknown_hash(), hashes[-1]]))
    done = await run_copy(t, save(t, hashes))
    advice = "Forget a dropped block at once, in host memory alone, and keep all others."
    check_counts(done, len(hashes), 1, "a save after its last block was dropped", advice)


@rule(*HOST)
async def host_cache_kept(t: Harness) -> None:
    """Its host cache outlasts its stream, and its next Hello lists it."""
    _, hashes = await saved_prompt(t)
    t.order(orders.drop(hashes[-1:]))
    await t.settle()
    await t.reconnect()
    listed = set(t.hello.host_cached_blocks)
    if not listed.issuperset(hashes[:-1]):
        raise Violation(
            "Its new Hello lacks blocks that it had just saved. Keep the host cache when a stream "
            "ends, and list it in `host_cached_blocks`."
        )
    if hashes[-1] in listed:
        raise Violation("Its new Hello lists a block that was dropped. List only what it has.")
    done = await run_copy(t, save(t, hashes[:-1]))
    advice = "List only what is really in host memory."
    check_counts(done, len(hashes) - 1, 0, "a save of blocks that its Hello listed", advice)
