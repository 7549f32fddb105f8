from array import array

from baton.hashing import block_hashes
from scheduler_svc.core.cache.prefix_index import PrefixIndex


def hashes_of(*ranges):
    return block_hashes(array("i", [token for each in ranges for token in each]), 1, "")


def test_it_names_the_holders_of_the_longest_prefix_until_they_lose_it():
    index = PrefixIndex()
    short, long = hashes_of(range(300)), hashes_of(range(900))
    forked = hashes_of(range(600), range(300))
    for holder, hashes in (("short", short), ("long", long), ("forked", forked)):
        index.add(holder, hashes)
    assert index.holders(hashes_of(range(1200))) == ("long",)
    assert index.holders(hashes_of(range(500), range(99))) == ("forked", "long")
    assert index.holders(hashes_of(range(1, 900))) == ()
    index.remove("long", long[200:])
    assert index.holders(long) == ("forked",)
    index.remove("forked", forked)
    assert index.holders(long) == ("short",)
