from array import array
from itertools import permutations

from hypothesis import given, settings
from hypothesis import strategies as st

from baton.hashing import block_hashes
from scheduler_svc.core.cache.ledger import FreedBlocks, KvLedger

prompts = st.lists(st.integers(0, 1), min_size=1, max_size=7)


def hashes_of(tokens, salt="", spans=(), block_tokens=1):
    return list(block_hashes(array("i", tokens), block_tokens, salt, spans))


def blocks_of(holdings):
    shared = {digest for hashes, _ in holdings for digest in hashes}
    return len(shared) + sum(blocks - len(hashes) for hashes, blocks in holdings)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(st.tuples(prompts, st.booleans()), max_size=6), prompts)
def test_what_is_counted_as_coming_free_is_what_does(entries, newcomer):
    holdings = [((hashes_of(tokens), len(tokens)), leaves) for tokens, leaves in entries]
    ledger, keep = KvLedger(100), hashes_of(newcomer)
    for holding, _ in holdings:
        ledger.acquire(*holding)
    assert ledger.used == blocks_of([holding for holding, _ in holdings])

    freeing = FreedBlocks(ledger, keep)
    for holding, _ in holdings:
        freeing.add(*holding)
    for holding, leaves in holdings:
        if not leaves:
            freeing.remove(*holding)
    promised = ledger.used - freeing.blocks + len(newcomer) - ledger.held(keep)
    for holding, leaves in holdings:
        if leaves:
            ledger.release(*holding)
    ledger.acquire(keep, len(newcomer))
    assert ledger.used == promised


def test_the_cache_hint_loses_tails_before_heads():
    ledger, hashes = KvLedger(6), hashes_of([1, 2, 3, 4, 5])
    ledger.acquire(hashes, 5)
    ledger.mark_written(hashes, 4)
    ledger.release(hashes, 5)
    assert (ledger.cached(hashes), ledger.free) == (4, 6)
    ledger.acquire((), 3)
    assert ledger.cached(hashes) == 3


def test_hashes_agree_as_far_as_tokens_salt_and_images_do():
    tokens = list(range(13))
    plain = hashes_of(tokens, block_tokens=4)

    def agreeing(other):
        return sum(a == b for a, b in zip(plain, other, strict=False))

    assert len(plain) == 3
    assert len(hashes_of(tokens[:12], block_tokens=4)) == 2, "the last token is always computed"
    assert agreeing(hashes_of([*tokens[:5], 99, *tokens[6:]], block_tokens=4)) == 1
    assert agreeing(hashes_of(tokens, "another tenant", block_tokens=4)) == 0
    cat, dog = (hashes_of(tokens, "", [(5, 2, image)], 4) for image in (b"cat", b"dog"))
    assert (agreeing(cat), cat[1] != dog[1], cat[2] != dog[2]) == (1, True, True)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.tuples(prompts, st.integers(0, 7), st.integers(0, 3)), max_size=12), prompts)
def test_runs_agree_with_sets_of_blocks_through_splits_and_merges(steps, probe):
    announced, holdings, written = set(), [], set()
    ledger = KvLedger(1000, (), announced.update, announced.difference_update)
    for tokens, computed, leaver in steps:
        hashes = hashes_of(tokens)
        ledger.acquire(hashes, len(tokens))
        ledger.mark_written(hashes, computed)
        holdings.append((hashes, len(tokens)))
        written.update(hashes[:computed])
        if leaver < len(holdings):
            ledger.release(*holdings.pop(leaver))
        held = {digest for hashes, _ in holdings for digest in hashes}
        assert (ledger.used, announced) == (blocks_of(holdings), held | written)
        assert ledger.held(hashes_of(probe)) == len(held.intersection(hashes_of(probe)))
        assert ledger.cached(hashes_of(probe)) == len(written.intersection(hashes_of(probe)))


def test_hashes_that_collide_leave_the_count_exact():
    holdings = [[1, 2, 3], [1, 9, 3], [1, 7], [4, 5, 4], [1, 2, 8, 6], [1, 0, 8, 5]]
    for order in permutations(holdings):
        ledger = KvLedger(32, cached=[4])
        for hashes in order:
            ledger.acquire(hashes, len(hashes))
            ledger.mark_written(hashes, len(hashes) - 1)
        for hashes in holdings:
            ledger.release(hashes, len(hashes))
        assert ledger.used == 0
        ledger.clear()
        assert not ledger.root.children
