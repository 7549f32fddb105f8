"""What a worker tells the scheduler about its cache."""

import secrets
from array import array
from contextlib import suppress

from baton.conformance.results import NotApplicable, Violation
from baton.conformance.rules.prefix_cache import new_salt
from baton.conformance.rules.rule import STEPPED, TOKENS, able, rule
from baton.conformance.scheduler.harness import Harness
from baton.conformance.scheduler.session import HEARTBEAT_S
from baton.hashing import block_hashes, first_seed


@rule(STEPPED, able("prefix_cache"))
async def no_cache_news(t: Harness) -> None:
    """It sends no CacheNews, which is only for self-paced workers."""
    await t.run(t.attempt(salt=secrets.token_hex(8)))
    await t.settle()


@rule(able("self_paced"), TOKENS)
async def cache_news(t: Harness) -> None:
    """If it sends CacheNews, that names a prompt's blocks as `hash_seed` says."""
    attempt, salt, cache = t.attempt(), new_salt(t), t.epoch.server_cache
    attempt.place.cache_salt, attempt.place.hash_seed = salt, first_seed(salt)
    await t.run(attempt)
    await t.listen(2 * HEARTBEAT_S)
    with suppress(Violation):  # a server may have events, and no prefix cache
        await t.until(lambda: cache.stored or cache.incomplete, "a cached block")
    if not cache.stored:
        raise NotApplicable("it reported no cached block")
    first = block_hashes(array("i", t.prompt), t.hello.model.block_tokens, salt)[0]
    what = (
        f"CacheNews with the hash {first}, which is the XXH3-64 of the prompt's first block, "
        "seeded with `hash_seed`"
    )
    await t.until(lambda: first in cache.stored or cache.incomplete, what)
    if first not in cache.stored:
        raise NotApplicable("its news is `incomplete`")
