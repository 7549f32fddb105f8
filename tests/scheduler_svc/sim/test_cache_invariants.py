"""Proof that the fault runs would notice a bug in the tiers, the pulls or the sessions."""

import pytest

from scheduler_svc.core.cache.host_cache import HostCache
from scheduler_svc.core.cache.session_table import Sessions
from scheduler_svc.core.state import cache_state
from scheduler_svc.core.state.cache_state import CacheState
from scheduler_svc.core.state.plan import ShareBlocks
from scheduler_svc.core.tiers import sources
from scheduler_svc.sim import client, fuzz
from scheduler_svc.sim.violation import Violation


def never_tell_a_worker_what_to_drop(patch):
    patch.setattr(CacheState, "order_drops", lambda *arguments: None)


def save_without_making_room(patch):
    patch.setattr(HostCache, "room_for", lambda *arguments: [])


def keep_the_memory_that_a_swap_needs(patch):
    patch.setattr(HostCache, "resize", lambda *arguments: None)


def keep_a_session_on_its_old_host_too(patch):
    keep = CacheState.keep

    def doubled(cache, session, hashes, worker):
        cache.kept_on.pop(session, None)
        keep(cache, session, hashes, worker)

    patch.setattr(CacheState, "keep", doubled)


def share_more_than_is_pulled(patch):
    class Wider(ShareBlocks):
        def __new__(cls, copy_id, hashes, lifetime_ms):
            return ShareBlocks(copy_id, [*hashes, 0], lifetime_ms)

    patch.setattr(cache_state, "ShareBlocks", Wider)


def pull_from_other_weights(patch):
    patch.setattr(sources, "is_peer", lambda one, other, now_s: one.shares and other.shares)


def wait_for_a_copy_for_ever(patch):
    patch.setattr(CacheState, "fail_late_copies", lambda c, _: setattr(c, "next_timeout_s", 1e9))


def let_tenants_share_their_ids(patch):
    begin = Sessions.begin_turn
    patch.setattr(Sessions, "begin_turn", lambda s, name, *rest: begin(s, ("a", name[1]), *rest))


def keep_a_session_that_has_ended(patch):
    patch.setattr(CacheState, "_forget", lambda *arguments: None)


def hash_without_the_cache_group(patch):
    hashes = client._hashes
    patch.setattr(client, "_hashes", lambda row, salt, *rest: hashes(row, 0, *rest))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plant", "told"),
    [
        (never_tell_a_worker_what_to_drop, "not counted"),
        (save_without_making_room, "host blocks"),
        (keep_the_memory_that_a_swap_needs, "host blocks"),
        (keep_a_session_on_its_old_host_too, "two places"),
        (share_more_than_is_pulled, "not told of its blocks"),
        (pull_from_other_weights, "across weights"),
        (wait_for_a_copy_for_ever, "never ended"),
        (let_tenants_share_their_ids, "another tenant's session"),
        (keep_a_session_that_has_ended, "has ended"),
        (hash_without_the_cache_group, "outside its group"),
    ],
)
def test_a_planted_bug_is_caught(plant, told, monkeypatch):
    """With `-s` it prints how soon."""
    plant(monkeypatch)
    with pytest.raises(Violation, match=told) as caught:
        for seed in range(500):
            fuzz.run_seed(seed)
    print(f"{plant.__name__}: seed {seed}: {caught.value!s:.80}")
