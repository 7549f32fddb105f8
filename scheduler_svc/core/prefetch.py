"""Sends a long prompt's KV ahead, chunk by chunk, while its later chunks are computed.

The blocks go into the prefix cache of the worker that is likely to decode it. So they reserve
nothing, and any request that is more urgent or ready first simply takes their room.
"""

from scheduler_svc.core import placement
from scheduler_svc.core.books import Books
from scheduler_svc.core.messages import Prefetch
from scheduler_svc.core.worker import Attempt, Health

_LEAST_COPY_MS = 1.0  # a shorter one is not worth a call of its own


def send_ahead(books: Books, attempt: Attempt) -> None:
    """Call it when a chunk that is not the last has been computed."""
    source = attempt.worker
    block_tokens = source.spec.block_tokens
    ready = min(attempt.computed // block_tokens, len(attempt.hashes))
    unsent_ms = source.timing.link.ms((ready - attempt.sent_blocks) * block_tokens)
    if attempt.decodes or attempt.leaving or unsent_ms < _LEAST_COPY_MS:
        return
    heir = attempt.heir
    if heir is None or heir not in books.fleet or heir.health is not Health.HEALTHY:
        heir = placement.likely_decoder(books, attempt)
        if heir is None or heir is source or not heir.spec.can_prefetch:
            return
        attempt.heir, attempt.sent_blocks = heir, 0
    first = max(attempt.sent_blocks, heir.kv.cached(attempt.hashes))
    attempt.sent_blocks = ready
    if first < ready <= heir.free_blocks:
        hashes = attempt.hashes[first:ready]
        heir.kv.mark_cached(hashes)
        books.order(heir, Prefetch(source, attempt.id, first, hashes))
